# Cloud AI 200, which also has precision=bf16. It takes QEfficient's 4 cores, and has no figures for sizing.
defaults:
  - ai100
  - _self_

chip: ai200
devices_per_card: null
cores_per_device: null
device_memory_gib: null
core_tflops: null
device_gb_per_s: null
num_cores: 4
