"""Lists the forms that programs rely on, each with a tiny program that has it and the option that avoids it.

The first rung is the plainest program. Each later one adds a single form to it, or to an earlier rung.
"""

from dataclasses import dataclass, replace

from stages.lib.ir.program_spec import Shapes
from stages.lib.parts import Part
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.doctor import tiny_graphs
from stages.lib.targets.ai100.options import Hardware
from stages.lib.uses.generate.parts import DECODE, LANG, VISION

_PLAIN, _SHAPES = Hardware(experts="gathered", replicate_kv_heads=False), Shapes(1, 16, 256)
_SLOTS = replace(_SHAPES, full_batch_size=2)


@dataclass(frozen=True)
class Rung:
    """Describes one tiny program."""

    form: str
    avoided_by: str | None
    mixer: tiny_graphs.Mixer = tiny_graphs.nothing
    hardware: Hardware = _PLAIN
    shapes: Shapes | None = _SHAPES
    part: Part = LANG
    precision: Precision = Precision.FP16
    comp_ctx_lengths: tuple[int, ...] = ()
    window: int = 0
    has_images: bool = False
    tolerance: float = 0.03
    """How far the card's results may be from the host's, as a share of the largest."""


RUNGS = (
    Rung("a decoder layer with its cache", None),
    Rung("depth-first scheduling", "hw.depth_first=false", hardware=replace(_PLAIN, depth_first=True)),
    Rung("layers as functions", "hw.sub_functions=false", hardware=replace(_PLAIN, sub_functions=True)),
    Rung("MXFP6 weights", "precision=fp16", precision=Precision.MXFP6, tolerance=0.15),
    Rung("4-bit weights", "precision=mxfp6", precision=Precision.INT4),
    Rung(
        "the MXINT8 cache",
        "hw.mxint8_kv_cache=false",
        hardware=replace(_PLAIN, mxint8_kv_cache=True),
    ),
    Rung("a layer's nodes in fp32", "hw.fp32_nodes=[]", hardware=replace(_PLAIN, finds_fp32_nodes=True)),
    Rung("continuous batching", "full_batch_size=null", shapes=_SLOTS),
    Rung("disaggregated serving", "mode=combined", part=DECODE),
    Rung("several context lengths", "comp_ctx_lengths=[]", comp_ctx_lengths=(64,)),
    Rung(
        "attention in blocks", "hw.attention_block_size=0", hardware=replace(_PLAIN, attention_block_size=64)
    ),
    Rung("state of a window's length", "hw.retain_full_kv=true", window=tiny_graphs.WINDOW),
    Rung("gathered experts", "hw.experts=dense", tiny_graphs.experts),
    Rung("dense experts", "hw.experts=gathered", tiny_graphs.experts, replace(_PLAIN, experts="dense")),
    Rung("packed experts", "hw.experts=dense", tiny_graphs.experts, replace(_PLAIN, experts="packed")),
    Rung("4-bit experts", "precision=mxfp6", tiny_graphs.experts, precision=Precision.INT4),
    Rung("the gated delta rule", "a model without linear attention", tiny_graphs.delta_net),
    Rung(
        "the delta rule over several blocks",
        "prefill_seq_len=64",
        tiny_graphs.delta_net,
        shapes=replace(_SHAPES, prefill_seq_len=128),
    ),
    Rung("slots of recurrent state", "full_batch_size=null", tiny_graphs.delta_net, shapes=_SLOTS),
    Rung("images among the tokens", "model.vision=false", has_images=True),
    Rung("a vision tower", "model.vision=false", shapes=None, part=VISION, has_images=True),
    Rung("slicing over devices", "hw.num_devices=1", hardware=replace(_PLAIN, num_devices=2)),
    Rung(
        "replicated KV heads",
        "hw.replicate_kv_heads=false",
        hardware=replace(_PLAIN, num_devices=4, replicate_kv_heads=True),
    ),
)
