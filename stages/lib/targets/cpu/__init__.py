"""ONNX Runtime on the CPU, with its native kernels."""
