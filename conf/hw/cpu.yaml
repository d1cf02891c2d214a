# This machine's processor, through ONNX Runtime.
target: cpu
threads: null
kernels: auto
fp16_kv_cache: false
state_memory: null
