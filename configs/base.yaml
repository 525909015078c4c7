# The packaged model, in about two hours on two CPU cores. Run it in a checkout: docs/builtin.md has the commands.
output_dir: runs/base
init_from: null
seed: 0

tokenizer:
  path: builtin

model:
  layers: 6
  width: 256
  heads: 4
  context_tokens: 256
  dropout: 0.0
  starts_copying: true

data:
  loss_turns: whole

train:
  batch_tokens: 4096
  optimizer: muon
  schedule: wsd
  learning_rate: 4.0e-3
  warmup_steps: 40
  valid_every_steps: 100
  valid_tokens: 16384

checkpoint:
  every_steps: 100

watchdog:
  timeout_s: null

stages:
  general:
    data:
      train:
        - {path: runs/corpora/smile, weight: 95}
        - {path: runs/corpora/crosswoz, weight: 3.5}
        - {path: runs/corpora/xpersona, weight: 1.5}
    train: {max_steps: 2800, final_learning_rate_share: 1.0}
  everyday: # Everyday talk alone makes the model forget longer turns, which finetuning needs. So a little of them stays.
    model: {dropout: 0.1}
    data:
      train:
        - {path: data_pipeline/everyday, weight: 56}
        - {path: runs/corpora/chained.jsonl, weight: 36}
        - {path: runs/corpora/smile, weight: 6}
        - {path: runs/corpora/crosswoz, weight: 2}
      valid: data_pipeline/everyday
    train: {max_steps: 3400, warmup_steps: 20, decay_share: 0.8}
  punctuation: # One more pass, so that it does not matter how the user ends a turn.
    model: {dropout: 0.1}
    data:
      train:
        - {path: runs/corpora/punctuated.jsonl, weight: 96}
        - {path: runs/corpora/smile, weight: 4}
      valid: data_pipeline/everyday
      loss_turns: all
    train: {max_steps: 900, learning_rate: 1.0e-3, warmup_steps: 20, decay_share: 0.9}
    # So small a model makes far more sense by search than by sampling. A ban on 3 characters would stop it naming the subject.
    decoding:
      num_beams: 8
      length_penalty: 0.6
      min_tokens: 2
      no_repeat_ngram_size: 4
      no_repeat_unit: characters
      no_repeat_spares_literals: true
      calculator: true
  contrasts: # Turns that differ in little but their meaning, so that the model learns to read them.
    model: {dropout: 0.1}
    data:
      train:
        - {path: runs/corpora/contrasts.jsonl, weight: 47}
        - {path: runs/corpora/punctuated-again.jsonl, weight: 45}
        - {path: runs/corpora/smile, weight: 8}
      valid: data_pipeline/contrasts
    train: {max_steps: 1300, learning_rate: 3.0e-3, warmup_steps: 20, final_learning_rate_share: 1.0}
  replies: # The learning rate falls, with most weight on the plainest replies.
    model: {dropout: 0.1}
    data:
      train:
        - {path: runs/corpora/contrasts.jsonl, weight: 64}
        - {path: runs/corpora/punctuated-again.jsonl, weight: 32}
        - {path: runs/corpora/smile, weight: 4}
      valid: data_pipeline/contrasts
      loss_turns: all
    train: {max_steps: 1400, learning_rate: 2.0e-3, warmup_steps: 10, decay_share: 1.0}
