"""What the targets that run ONNX graphs have in common."""
