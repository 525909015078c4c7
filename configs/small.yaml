# Pretraining of a 34M model: minutes on one GPU, or hours on a CPU, for a corpus of a few million tokens.
output_dir: runs/small
init_from: null
seed: 0

tokenizer:
  vocab_size: 16000

model:
  layers: 8
  width: 512
  heads: 8
  context_tokens: 512
  dropout: 0.1
  attention_dropout: 0.0 # Any other value gives up the fastest attention kernel.

data:
  train: null # The starter corpus.
  valid: null

train:
  max_steps: 20000
  max_epochs: 10
  batch_tokens: 16384
  micro_batch_tokens: 4096
  learning_rate: 1.0e-3
  warmup_steps: 200
  valid_every_steps: 500

checkpoint:
  every_steps: 500

watchdog:
  timeout_s: null
