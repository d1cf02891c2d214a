"""This package builds programs for ONNX Runtime on the CPU, with its native kernels."""
