"""This package builds programs for GPUs of any vendor, through ONNX Runtime and its WebGPU provider."""
