"""This package holds what the targets that run ONNX graphs have in common."""
