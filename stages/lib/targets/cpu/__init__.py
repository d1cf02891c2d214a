"""This package builds programs for ONNX Runtime on the CPU.

It has two dialects. `stock` writes ONNX Runtime's own operators, and `own` writes ours, whose kernels are the
C code in `c/`. A program ships a graph in each.
"""
