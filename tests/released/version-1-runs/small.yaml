base: tiny
tokenizer: {vocab_size: 600}
model: {layers: 2, width: 8, heads: 2, context_tokens: 64, dropout: 0.1}
data: {holdout: 0.2}
train: {max_steps: 24, batch_tokens: 256, learning_rate: 0.02, warmup_steps: 2, valid_every_steps: 12, sample_replies: 0}
checkpoint: {every_steps: 12}
