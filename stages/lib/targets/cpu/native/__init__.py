"""These modules lower kernel ops to ONNX Runtime's own operators."""

from stages.lib.targets.shared.contrib import CONTRIB as CONTRIB

INT8_ACTIVATIONS = 4
"""The `accuracy_level` at which a quantised product uses the processor's integer dot products."""
CLEAR_PADDING = "clear_padding"
"""The name of a layer's Where that gives padding zeros, and a real token its second input."""
FP16_CACHE = "fp16_kv_cache"
"""The key in a graph's metadata that asks our kernels to keep keys and values in float16."""
