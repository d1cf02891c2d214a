# This machine's processor, through ONNX Runtime.
target: cpu
threads: null  # at run time; null uses every core that the process may run on
