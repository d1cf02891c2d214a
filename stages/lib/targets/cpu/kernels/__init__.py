"""This package holds our own C kernels, which replace ONNX Runtime's stock operators when a program opens."""
