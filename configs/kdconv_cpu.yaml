# A small model that quotes facts and rates replies, in under an hour on two CPU cores. benchmarks/quality.py runs it.
output_dir: runs/kdconv_cpu
init_from: null
seed: 0

tokenizer:
  vocab_size: 6000

model:
  layers: 4
  width: 192
  heads: 4
  context_tokens: 160
  dropout: 0.1
  starts_copying: true

data:
  # Use the raw corpora. Cleaning would mask the public phone numbers of places, which the model should quote.
  train: ???
  valid: null
  holdout: 0.1 # `eval tune` chooses its settings on this slice.

train:
  batch_tokens: 2080
  warmup_steps: 50
  weight_decay: 0.1
  valid_every_steps: 400
  valid_tokens: 32768

checkpoint:
  every_steps: 400

watchdog:
  timeout_s: null

stages:
  general: # Prose, LCCC, DuConv and KdConv.
    data: {knowledge_share: 0.1}
    rating: {self_labelled_share: 0.1}
    train: {max_steps: 1800, learning_rate: 3.0e-3, final_learning_rate_share: 0.2}
  grounded: # KdConv and DuConv.
    data: {knowledge_share: 0.66, knowledge_swaps: 4}
    rating: {self_labelled_share: 0.13}
    train: {max_steps: 1500, batch_tokens: 4160, learning_rate: 1.5e-3, valid_every_steps: 300}
