# Cloud AI 100 Ultra: four devices of 16 cores and 32 GB each.
defaults:
  - ai100
  - _self_

devices_per_card: 4
core_tflops: 4.5
num_devices: 4
