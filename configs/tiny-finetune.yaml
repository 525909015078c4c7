# Finetuning of a trained model of about this size, on dialogue.
base: tiny
output_dir: runs/tiny-finetune
init_from: ???

train:
  max_steps: 400
  max_epochs: 3
  batch_tokens: 1024
  learning_rate: 1.0e-3
  final_learning_rate_share: 0.1
  warmup_steps: 20
  valid_every_steps: 100
  patience: 3
  export: best

checkpoint:
  every_steps: 100
