defaults:
  - _self_
  - model: smollm2_135m
  - hw: cpu
  - seq: default

precision: null        # null is the target's own: fp32 on cpu, fp16 on ai100
mode: combined         # disaggregated builds one program for prefill and one for decode
full_batch_size: null  # state slots, for continuous batching
comp_ctx_lengths: null # the lengths of cache that a step on a card can read; null chooses, [] reads all
image_sizes: [[354, 536]]  # the heights and widths that a vision tower is compiled for
until: null            # the last stage to run

validate:
  max_kl: null         # the budget in nats per token; null is the precision's own
  layerwise: null      # null goes layer by layer only if the model is too large for memory

cache:
  dir: null            # null is $PIPELINE_CACHE, or else the user's cache folder
  remote: null         # a folder, or a URL such as s3://bucket/prefix
  push: true           # false only reads the remote
  timeout_s: 30        # a remote that is silent for this long is given up

executor: local        # or ray
jobs: 1                # stages at once, on this machine
memory_gib: null       # what those stages may use together; null is what is free
