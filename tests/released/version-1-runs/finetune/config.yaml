output_dir: /srv/bot/finetune
init_from: tuned
seed: 0
tokenizer:
  path: null
  vocab_size: 600
  speaker_tokens: null
model:
  layers: 2
  width: 8
  heads: 2
  vocab_size: null
  context_tokens: 64
  dropout: 0.1
  attention_dropout: 0.0
  starts_copying: false
lora:
  rank: null
  alpha: null
  targets: null
data:
  train:
  - path: /srv/bot/data/faq.csv
    weight: null
  - path: /srv/bot/data/labelled.txt
    weight: null
  valid: null
  holdout: 0.2
  loss_turns: assistant
  earlier:
  - path: /srv/bot/data/array.json
    weight: null
  replay_share: 0.2
  knowledge_share: 0.0
  knowledge_swaps: 0
  cache_dir: null
rating:
  self_labelled_share: 0.0
  ratings:
  - /srv/bot/ratings
  ratings_share: 0.1
  labelled_by: model
train:
  max_steps: 24
  max_epochs: null
  batch_tokens: 256
  micro_batch_tokens: 4096
  learning_rate: 0.02
  final_learning_rate_share: 0.01
  warmup_steps: 2
  weight_decay: 0.1
  max_gradient_norm: 1.0
  zero_stage: 0
  offload_optimizer: false
  activation_checkpointing: false
  precision: auto
  check_memory: true
  valid_every_steps: 12
  valid_tokens: 65536
  sample_replies: 0
checkpoint:
  every_steps: 12
  keep: 2
watchdog:
  enabled: true
  timeout_s: null
  check_every_steps: 100
  recompute_every_steps: null
  max_restarts: 3
collectives:
  optcc: false
  probe_every_steps: 50
  tune: false
  table_dir: null
stages: {}
