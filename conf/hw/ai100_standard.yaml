# Cloud AI 100 Standard: one device of 14 cores and 16 GB.
defaults:
  - ai100
  - _self_

cores_per_device: 14
device_memory_gib: 15
num_cores: 14
