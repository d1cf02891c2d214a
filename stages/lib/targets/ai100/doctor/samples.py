"""Lists the forms that programs rely on, each with a tiny program that has it and the option that avoids it.

The first sample is the plainest program. Each later one adds a single form to it, or to an earlier sample.
"""

from dataclasses import dataclass, replace
from typing import Any

from stages.lib.ir.program_spec import Shapes
from stages.lib.parts import Part
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.doctor import tiny_graphs
from stages.lib.targets.ai100.options import Hardware
from stages.lib.targets.ai100.partitions import Partition

_PLAIN, _SHAPES = Hardware(experts="gathered", replicate_kv_heads=False), Shapes(1, 16, 256)
_SLOTS = replace(_SHAPES, full_batch_size=2)
_PIPELINE = replace(_PLAIN, num_devices=2, partitions=2, layout=(Partition(0, 1, 1), Partition(1, 2, 1)))


@dataclass(frozen=True)
class Sample:
    """Describes a tiny program that shows whether the compiler and the card take one form."""

    form: str
    avoided_by: str | None
    mixer: tiny_graphs.Mixer = tiny_graphs.nothing
    hardware: Hardware = _PLAIN
    shapes: Shapes | None = _SHAPES
    part: Part = tiny_graphs.COMBINED
    precision: Precision = Precision.FP16
    comp_ctx_lengths: tuple[int, ...] = ()
    window: int = 0
    has_images: bool = False
    tolerance: float = 0.03
    """How far the card's results may be from the host's, as a share of the largest."""


def _in_bf16(form: str, **fields: Any) -> Sample:
    return Sample(f"{form} in bf16", "precision=fp16", precision=Precision.BF16, tolerance=0.08, **fields)


SAMPLES = (
    Sample("a decoder layer with its cache", None),
    Sample("a norm of activations of 30,000", "the norms' names in hw.fp32_nodes", tiny_graphs.large_norm),
    Sample("depth-first scheduling", "hw.depth_first=false", hardware=replace(_PLAIN, depth_first=True)),
    Sample("layers as functions", "hw.sub_functions=false", hardware=replace(_PLAIN, sub_functions=True)),
    Sample("MXFP6 weights", "precision=fp16", precision=Precision.MXFP6, tolerance=0.15),
    Sample("4-bit weights", "precision=mxfp6", precision=Precision.INT4),
    Sample(
        "the MXINT8 cache",
        "hw.mxint8_kv_cache=false",
        hardware=replace(_PLAIN, mxint8_kv_cache=True),
    ),
    Sample("a layer's nodes in fp32", "hw.fp32_nodes=[]", hardware=replace(_PLAIN, finds_fp32_nodes=True)),
    Sample("continuous batching", "full_batch_size=null", shapes=_SLOTS),
    Sample("more slots than rows", "kv_cache_batch_size=null", shapes=replace(_SLOTS, kv_cache_batch_size=3)),
    Sample("disaggregated serving", "mode=combined", part=tiny_graphs.DECODE_ONLY),
    Sample("several context lengths", "comp_ctx_lengths=[]", comp_ctx_lengths=(64,)),
    Sample(
        "attention in blocks", "hw.attention_block_size=0", hardware=replace(_PLAIN, attention_block_size=64)
    ),
    Sample("heads in blocks", "hw.head_block_size=null", hardware=replace(_PLAIN, head_block_size=1)),
    Sample("state of a window's length", "hw.retain_full_kv=true", window=tiny_graphs.WINDOW),
    Sample("gathered experts", "hw.experts=dense", tiny_graphs.experts),
    Sample("dense experts", "hw.experts=gathered", tiny_graphs.experts, replace(_PLAIN, experts="dense")),
    Sample("packed experts", "hw.experts=dense", tiny_graphs.experts, replace(_PLAIN, experts="packed")),
    Sample("4-bit experts", "precision=mxfp6", tiny_graphs.experts, precision=Precision.INT4),
    Sample("the gated delta rule", "a model without linear attention", tiny_graphs.delta_net),
    Sample(
        "the delta rule over several blocks",
        "prefill_seq_len=64",
        tiny_graphs.delta_net,
        shapes=replace(_SHAPES, prefill_seq_len=128),
    ),
    Sample("slots of recurrent state", "full_batch_size=null", tiny_graphs.delta_net, shapes=_SLOTS),
    Sample("a step that checks guesses", "speculation.method=off", part=tiny_graphs.GUESSING),
    Sample(
        "guesses that a window and recurrent state drop",
        "speculation.method=off",
        tiny_graphs.delta_net,
        shapes=_SLOTS,
        part=tiny_graphs.GUESSING,
        window=tiny_graphs.WINDOW,
    ),
    Sample(
        "sampling on the card", "hw.sampler=host", hardware=replace(_PLAIN, sampler="guided"), shapes=_SLOTS
    ),
    Sample("images among the tokens", "model.vision=false", has_images=True),
    Sample("a vision tower", "model.vision=false", shapes=None, part=tiny_graphs.TOWER, has_images=True),
    Sample("slicing over devices", "hw.num_devices=1", hardware=replace(_PLAIN, num_devices=2)),
    Sample(
        "replicated KV heads",
        "hw.replicate_kv_heads=false",
        hardware=replace(_PLAIN, num_devices=4, replicate_kv_heads=True),
    ),
    Sample("pipeline partitions", "hw.partitions=1", hardware=_PIPELINE),
    Sample(
        "partitions of layers as functions",
        "hw.sub_functions=false",
        tiny_graphs.delta_net,
        replace(_PIPELINE, sub_functions=True),
    ),
    _in_bf16("a decoder layer"),
    _in_bf16("experts", mixer=tiny_graphs.experts),
    _in_bf16("the delta rule with guesses", mixer=tiny_graphs.delta_net, part=tiny_graphs.GUESSING),
    _in_bf16("the MXINT8 cache", hardware=replace(_PLAIN, mxint8_kv_cache=True)),
    _in_bf16("sampling on the card", hardware=replace(_PLAIN, sampler="guided"), shapes=_SLOTS),
    _in_bf16("images among the tokens", has_images=True),
    _in_bf16("a vision tower", shapes=None, part=tiny_graphs.TOWER, has_images=True),
)
