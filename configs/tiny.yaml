# A model that trains in minutes on two CPU cores. It shows the pipeline; it will not hold a conversation.
output_dir: runs/tiny
init_from: null
seed: 0

tokenizer:
  vocab_size: 3400

model:
  layers: 4
  width: 128
  heads: 4
  context_tokens: 128
  dropout: 0.1
  attention_dropout: 0.0 # On a CPU, any other value gives up the fused attention kernel.

data:
  train: null # The starter corpus.
  valid: null # The valid split of data.train, or a held-out share of it.

train:
  max_steps: 400
  batch_tokens: 1024
  learning_rate: 3.0e-3
  warmup_steps: 40
  weight_decay: 0.1
  valid_every_steps: 200

checkpoint:
  every_steps: 200

watchdog:
  timeout_s: null
