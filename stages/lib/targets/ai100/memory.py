"""Calculates what a program takes of the devices' memory, before anything is built."""

import math

from stages.errors import InputError
from stages.lib.models.facts import ModelFacts
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.options import MAX_DEVICES, Hardware
from stages.lib.targets.compile_options import CompileOptions

GIB = 2**30
FP16_BYTES = 2
MXINT8_BYTES = 33 / 32


def device_bytes(facts: ModelFacts, options: CompileOptions[Hardware]) -> tuple[int, int]:
    """Return the bytes that a program's weights and its state take on the devices, activations aside."""
    sizes, shapes = facts.sizes, options.shapes
    if shapes is None:
        return sizes.vision_parameters * FP16_BYTES, 0
    # The embedding is gathered from, so it stays fp16, and a tied output matrix is a second copy.
    multiplied = sizes.parameters - (0 if sizes.tied else sizes.embedding)
    weights = multiplied * options.precision.bytes_per_weight + sizes.embedding * FP16_BYTES
    cache_bytes = MXINT8_BYTES if options.hardware.mxint8_kv_cache else FP16_BYTES
    row = sizes.kv_per_token * shapes.ctx_len * cache_bytes + sizes.recurrent_state * FP16_BYTES
    return round(weights), round(row * shapes.slots)


def check_fit(facts: ModelFacts, options: CompileOptions[Hardware]) -> None:
    """Refuse a program whose weights and state alone exceed the devices' memory."""
    hardware = options.hardware
    weights, state = (size / GIB for size in device_bytes(facts, options))
    needed = math.ceil((weights + state) / hardware.device_memory_gib)
    if needed <= hardware.num_devices:
        return
    remedies = [f"hw.num_devices={needed}"] if needed <= MAX_DEVICES else []
    if options.shapes is not None and options.precision != Precision.MXFP6:
        remedies.append("precision=mxfp6")
    if state > weights / 10:
        remedies.append("a smaller ctx_len or batch")
    limit = f", and one program spans at most {MAX_DEVICES}" if needed > MAX_DEVICES else ""
    raise InputError(
        f"The {options.part} program needs {weights + state:.1f} GiB ({weights:.1f} of {options.precision} "
        f"weights, {state:.1f} of state), but {hardware.num_devices} x {hardware.device_memory_gib:g} GiB "
        f"is available. It takes {needed} devices{limit}. Try {', or '.join(remedies) or 'a smaller model'}."
    )
