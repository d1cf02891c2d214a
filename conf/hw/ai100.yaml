# Cloud AI 100 Pro: one device of 16 cores and 32 GB.
target: ai100
chip: ai100
devices_per_card: 1
cores_per_device: 16
device_memory_gib: 30
core_tflops: 7.8
device_gb_per_s: 137

num_cores: 16
num_devices: 1
partitions: 1
partition_file: null
mos: null
depth_first: null
sub_functions: false
experts: auto
sampler: host
max_top_k: 512
vision_size: null
mxint8_kv_cache: false
fp32_nodes: []
extra_flags: []

attention_block_size: null
head_block_size: null
retain_full_kv: false
replicate_kv_heads: true
state_tag: null

sdk: auto
sdk_root: /opt/qti-aic
sdk_version: null
device_ids: []
state_memory: null

prefill: &inherit
  num_cores: null
  num_devices: null
  partitions: null
  partition_file: null
  mos: null
  depth_first: null
  sub_functions: null
  experts: null
  fp32_nodes: null
  extra_flags: null
  device_ids: null
decode: *inherit
head: *inherit
vision: *inherit
