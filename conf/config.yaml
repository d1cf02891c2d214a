defaults:
  - _self_
  - model: smollm2_135m
  - hw: cpu
  - seq: default

precision: null        # null is the target's own: fp32 on cpu, fp16 on ai100
mode: combined         # disaggregated builds one program for prefill and one for decode
full_batch_size: null  # state slots, for continuous batching; auto takes the most that a card holds
kv_cache_batch_size: null  # more slots than that on a card or an NPU; those that do not run keep prefixes
comp_ctx_lengths: null # the lengths of cache that a step on a card can read; null chooses, [] reads all
image_sizes: [[354, 536]]  # the heights and widths of image that are validated, and compiled where shapes are static
prefixes: []           # files with the openings of conversations, whose state is computed now and shipped
until: null            # the last stage to run

speculation:           # guess tokens ahead, and check several in one run
  method: auto         # or off, lookup, mtp or draft; auto guesses only where that cannot change a token
  model: null          # the draft: a smaller checkpoint with the same vocabulary
  precision: null      # the draft's; null is the model's
  guesses: null        # the most that a step checks; null is 3 where shapes are fixed, and 8 elsewhere

quantize:
  calibration: null    # self, or a file of text: round int4 and int8 weights so that they lose least on it
  max_size: null       # such as 92MB, for the weights; null is the size that the precision has uncalibrated
  tokens: 8192         # how much text to calibrate on

validate:
  max_kl: null         # the budget in nats per token; null is the precision's own, which only warns
  layerwise: null      # null goes layer by layer if the model is large
  max_boundary: 4096   # the furthest window, or other boundary in the context, that validation crosses
  random_weights: false  # true accepts a model that predicts text no better than chance

evaluate:              # runs only if data or tasks is given
  data: null           # a file of plain text, or of texts or conversations in JSON, CSV or Parquet
  field: null          # the field or column of each record to read; null finds text or messages
  window: null         # the tokens that a model reads at once; null is ctx_len, up to 4096
  max_tokens: null     # score only the file's first so many
  max_kl: null         # this and the next two are budgets on the data
  max_perplexity: null
  min_top1: null
  min_cosine: null     # this and the next two are budgets for models that embed or rerank
  min_neighbours: null
  min_order: null
  tasks: []            # lm-evaluation-harness's tasks, by name or by the path of a YAML file
  include_path: null   # a folder of your own tasks, which can then be named
  limit: null          # the most samples of each task
  num_fewshot: null    # null is each task's own
  apply_chat_template: false
  min_scores: {}       # budgets on the tasks, like {hellaswag: {acc_norm: 0.4}}

cache:
  dir: null            # null is $PIPELINE_CACHE, or else the user's cache folder
  remote: null         # a folder, or a URL such as s3://bucket/prefix
  push: true           # false only reads the remote
  push_private: false  # true also pushes what holds your own text, such as evaluate.data's
  timeout_s: 30        # a remote that is silent for this long is given up

executor: local        # or ray
jobs: 1                # stages at once, on this machine
memory_gib: null       # what those stages may use together; null is what is free
