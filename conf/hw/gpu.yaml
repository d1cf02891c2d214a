# This machine's GPU, through ONNX Runtime. It needs the `gpu` extra.
target: gpu
provider: webgpu
allow_software: false
device_ids: []
fp16_kv_cache: false
state_memory: null
