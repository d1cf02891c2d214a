# This machine's GPU, through ONNX Runtime. It needs the `gpu` extra.
target: gpu
provider: webgpu       # runs on Vulkan and Metal
allow_software: false  # true takes an adapter that the processor emulates, such as Mesa's lavapipe
state_memory: null     # at run time: the most host memory for kept prefixes; null follows the machine
