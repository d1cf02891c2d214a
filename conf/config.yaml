# These are the defaults. `python -m pipeline --help KEY` and docs/reference/keys.md describe each key.
defaults:
  - _self_
  - model: smollm2_135m
  - hw: cpu
  - seq: default

precision: null
mode: combined
full_batch_size: null
kv_cache_batch_size: null
comp_ctx_lengths: null
image_sizes: [[354, 536]]
prefixes: []
until: null

speculation:
  method: auto
  model: null
  precision: null
  guesses: null

quantize:
  calibration: null
  max_size: null
  tokens: 8192

validate:
  max_kl: null
  layerwise: null
  max_boundary: 4096
  random_weights: false

evaluate:
  data: null
  field: null
  window: null
  max_tokens: null
  max_kl: null
  max_perplexity: null
  min_top1: null
  min_cosine: null
  min_neighbours: null
  min_order: null
  tasks: []
  include_path: null
  limit: null
  num_fewshot: null
  apply_chat_template: false
  enable_thinking: null
  think_end_token: null
  gen_kwargs: {}
  min_scores: {}

choose:
  max_size: null
  max_kl: null
  max_ttft: null
  min_tokens_per_s: null
  prompt_tokens: null
  calibrate: true

cache:
  dir: null
  remote: null
  push: true
  push_private: false
  timeout_s: 30

executor: local
jobs: 1
memory_gib: null
