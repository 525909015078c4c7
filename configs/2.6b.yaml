# Pretraining of PanGu-α 2.6B, on a cluster. One GPU of 80 GB holds it.
base: 350m
output_dir: runs/2.6b

model:
  layers: 32
  width: 2560
  heads: 32

train:
  batch_tokens: 524288
  micro_batch_tokens: 4096
  warmup_steps: 2000
