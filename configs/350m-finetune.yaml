# Finetuning of a trained model of about this size, on dialogue.
base: 350m
output_dir: runs/350m-finetune
init_from: ???

data:
  holdout: 0.02

train:
  max_steps: 20000
  max_epochs: 3
  batch_tokens: 32768
  learning_rate: 5.0e-5
  final_learning_rate_share: 0.1
  warmup_steps: 100
  valid_every_steps: 100
  patience: 3
  export: best

checkpoint:
  every_steps: 100
