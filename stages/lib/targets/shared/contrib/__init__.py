"""These modules lower kernel ops to operators of ONNX Runtime that several of its providers have."""

CONTRIB = "com.microsoft"
