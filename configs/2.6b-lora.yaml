# Finetuning of a model of about 2.6B parameters through LoRA. It fits a GPU of 16 GB, or a CPU with 24 GB.
base: 2.6b-finetune
output_dir: runs/2.6b-lora

lora:
  rank: 16

train:
  batch_tokens: 16384
  micro_batch_tokens: 2048
  learning_rate: 2.0e-4
  zero_stage: 0
  activation_checkpointing: true
