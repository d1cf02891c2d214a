"""Builds programs for the Hexagon NPU of Snapdragon chips, with the compiler in `onnxruntime-qnn`."""
