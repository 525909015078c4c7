# Finetuning of a trained model of about this size, on dialogue.
base: small
output_dir: runs/small-finetune
init_from: ???

train:
  max_steps: 10000
  max_epochs: 3
  batch_tokens: 8192
  learning_rate: 3.0e-4
  final_learning_rate_share: 0.1
  warmup_steps: 50
  valid_every_steps: 100
  patience: 3
  export: best

checkpoint:
  every_steps: 100
