# Finetuning of the packaged model on your dialogues, in minutes on a CPU.
output_dir: runs/base-finetune
init_from: builtin
seed: 0

model:
  context_tokens: 256
  dropout: 0.1

data:
  train: null # The starter corpus.
  valid: null
  holdout: 0.05
  replay_share: 0.2 # Everyday talk, so that the model does not forget it.

train:
  max_steps: 2000
  max_epochs: 3
  batch_tokens: 2048
  optimizer: muon
  schedule: wsd
  decay_share: 1.0
  learning_rate: 1.0e-3
  warmup_steps: 5
  valid_every_steps: 30
  valid_tokens: 8192
  sample_replies: 1
  patience: 3
  export: best

checkpoint:
  every_steps: 90

watchdog:
  timeout_s: null
