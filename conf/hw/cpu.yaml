# This machine's processor, through ONNX Runtime.
target: cpu
threads: null  # at run time; null uses every core that the process may run on
kernels: auto  # at run time: the fastest of avx512, avx2 and ONNX Runtime's stock operators
fp16_kv_cache: false  # halves what attention reads
state_memory: null  # at run time: the most memory for state, such as 2GB; null follows the machine
