# Pretraining of PanGu-α 350M, on one GPU or more.
output_dir: runs/350m
init_from: null
seed: 0

tokenizer:
  vocab_size: 40000

model:
  layers: 24
  width: 1024
  heads: 16
  vocab_size: 40000
  context_tokens: 1024
  dropout: 0.1
  attention_dropout: 0.0 # PanGu-α had 0.1, which gives up the fastest attention kernel.

data:
  train: ???
  valid: null
  holdout: 0.001

train:
  max_steps: 100000
  max_epochs: 4
  batch_tokens: 262144
  micro_batch_tokens: 8192
  learning_rate: 1.0e-4 # PanGu-α's own, falling to 1e-6.
  final_learning_rate_share: 0.01
  warmup_steps: 1000
  zero_stage: 2
  valid_every_steps: 500

checkpoint:
  every_steps: 500

watchdog:
  timeout_s: null
