"""Calculates what a program takes of an adapter's memory, from the model's sizes."""

from dataclasses import replace

from stages.lib.models.facts import ModelFacts
from stages.lib.sizes import format_size
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.gpu.adapter import Adapter
from stages.lib.targets.gpu.options import SMALLEST_BINDING, Hardware, cache_length
from stages.lib.targets.sizing import Sizing

_FP32 = 4
_LIVE_COPIES = 4
"""A product's result, its two halves and what the activation makes of them are alive at once."""


def sizing(facts: ModelFacts, options: CompileOptions[Hardware], adapter: Adapter) -> Sizing:
    """Return the program's memory. Its speed has no ceiling here, since no driver tells the bandwidth."""
    sizes, layout, shapes = facts.sizes, facts.layout, options.shapes
    if shapes is None:
        parameters, state = sizes.vision_parameters if options.part.graph.is_tower else sizes.parameters, 0
        activations = (
            max(rows * length for rows, length in options.whole_inputs(facts)) * layout.widest_product
        )
    else:
        parameters = sizes.parameters
        cached = _keys_and_values(facts, shapes.ctx_len, cache_length(shapes))
        is_halved = options.hardware.fp16_kv_cache and adapter.has_fp16
        state = shapes.slots * (cached // (1 + is_halved) + sizes.recurrent_state)
        activations = shapes.prefill_seq_len * max(
            layout.widest_product, layout.experts_per_token * layout.hidden
        )
        # The scores of a long chunk are made a binding at a time.
        activations += min(layout.heads * shapes.prefill_seq_len * shapes.ctx_len, SMALLEST_BINDING // _FP32)
    width = options.precision.bytes_per_weight
    is_widened = options.precision.bits("matrix") == 16 and not adapter.has_fp16
    found = Sizing(
        options.part.name,
        devices=1,
        weights_bytes=round(parameters * (_FP32 if is_widened else width)),
        state_bytes=state * _FP32,
        activation_bytes=activations * _LIVE_COPIES * _FP32,
        capacity_bytes=adapter.memory_bytes,
    )
    if found.fits:
        return found
    needs = f"The {options.part.name} program needs about {format_size(found.total_bytes)}"
    return replace(found, notes=(f"{needs}, and {adapter.name} has {format_size(adapter.memory_bytes)}.",))


def _keys_and_values(facts: ModelFacts, ctx_len: int, places: int) -> int:
    """Return the elements in one row's caches. A layer with a shorter window keeps only that."""
    layout, window = facts.layout, facts.sliding_window
    windowed = layout.window_layers if window and window < ctx_len else 0
    kept = (layout.attention_layers - windowed) * places + windowed * (window or 0)
    return facts.sizes.kv_per_token * kept // max(layout.attention_layers, 1)
