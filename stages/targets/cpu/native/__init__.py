"""Kernel ops as ONNX Runtime's own operators."""

CONTRIB = "com.microsoft"
INT8_ACTIVATIONS = 4
"""The `accuracy_level` at which a quantised product uses the processor's integer dot products."""
