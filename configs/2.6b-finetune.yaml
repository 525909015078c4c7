# Finetuning of a trained model of about this size, on dialogue.
base: 2.6b
output_dir: runs/2.6b-finetune
init_from: ???

data:
  holdout: 0.02

train:
  max_steps: 20000
  max_epochs: 3
  batch_tokens: 65536
  learning_rate: 2.0e-5
  final_learning_rate_share: 0.1
  warmup_steps: 100
  valid_every_steps: 100
  patience: 3
  export: best

checkpoint:
  every_steps: 100
