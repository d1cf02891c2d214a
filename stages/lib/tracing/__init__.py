"""Runs transformers' own code without weights, and writes it down as a graph of kernel ops.

transformers builds the model on the meta device, and a dispatch mode writes each ATen call down as ONNX. That
takes a fraction of the time of `torch.export` and its converter, and emits only operators that every target
has. Where a static graph cannot follow the code, as in attention, experts and recurrences, `patches` put a
kernel op in its place.

A vision tower is traced through `get_image_features`. Its features join the embeddings that the model hands
to its own decoder.
"""
