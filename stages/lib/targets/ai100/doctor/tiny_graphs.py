"""Makes models of tiny layers out of kernel ops, with seeded weights and without a checkpoint."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.interface import COMP_CTX_LENGTHS, LOGITS_TO_KEEP
from stages.lib.ir.weight_source import WeightSource
from stages.lib.ir.weight_spec import KERNELS, WeightSpec
from stages.lib.models.facts import LayerLayout, ModelFacts, Sizes, VisionFacts
from stages.lib.parts import Graph, Part
from stages.lib.quantize.precision import Role

VOCABULARY, HIDDEN, HEADS, KV_HEADS, WIDTH, WINDOW = 256, 128, 4, 2, 32, 24
EXPERTS, CHOSEN = 8, 2
_DECODER = Graph(
    "decoder",
    "",
    ("input_ids", "position_ids"),
    ("logits",),
    optional_ports=(
        "vision_embeds",
        "image_idx",
        "image_idx_output",
        "batch_index",
        COMP_CTX_LENGTHS,
        LOGITS_TO_KEEP,
    ),
    keeps_state=True,
)
COMBINED = Part("combined", _DECODER, prefills=True, decodes=True)
GUESSING = Part("guessing", _DECODER, prefills=True, decodes=True, guesses=3)
DECODE_ONLY = Part("decode_only", _DECODER, decodes=True)
TOWER = Part(
    "tower", Graph("tower", "", ("pixel_values", "image_grid_thw"), ("vision_embeds",), is_tower=True)
)
"""These graphs are written by hand, so they name no wrapper to trace."""
VISION = VisionFacts(
    patch_size=4,
    temporal_patch_size=2,
    merge_size=2,
    deepstack_layers=0,
    image_token_id=VOCABULARY - 1,
    start_token_id=VOCABULARY - 2,
    end_token_id=VOCABULARY - 3,
)
IMAGE_SIZE, PATCH_WIDTH, _TABLE_SIDE = (24, 40), 3 * 2 * 4 * 4, 8
FACTS = ModelFacts(
    architecture="Tiny",
    family="Tiny",
    model_type="tiny",
    layers=1,
    vocab_size=VOCABULARY,
    max_context=None,
    context_limit_reason="",
    sliding_window=WINDOW,
    experts=EXPERTS,
    stop_token_ids=(),
    sizes=Sizes(0, 0, False, 0, 0, 0, 0),
    vision=None,
    layout=LayerLayout(
        hidden=HIDDEN, heads=HEADS, kv_heads=KV_HEADS, head_width=WIDTH, experts_per_token=CHOSEN
    ),
)
"""This is as much of a tiny model's facts as the choice of forms reads."""


class KernelGraphBuilder(GraphBuilder):
    """Builds a graph of kernel ops, as transform would leave it."""

    def kernel(self, name: str, *inputs: Any, **attributes: Any) -> Any:
        return self.emit(name, *inputs, domain=KERNELS, **attributes)

    def weight(self, name: str, role: Role, *shape: int) -> Any:
        return self.kernel("Weight", spec=WeightSpec((name,), shape, role).encode().decode())

    def linear(self, x: Value, name: str, columns: int) -> Any:
        return self.kernel("Linear", x, self.weight(name, "matrix", columns, HIDDEN))


Mixer = Callable[[KernelGraphBuilder, Value, Value], Value]
"""Takes the hidden state and the tokens' scores for the experts, and gives what is added to the former."""


def nothing(op: KernelGraphBuilder, x: Value, scores: Value) -> Value:
    return x


def large_norm(op: KernelGraphBuilder, x: Value, scores: Value) -> Value:
    """Normalise rows in which one activation is 30,000, as at the first token of many real models."""
    large = op.Where(np.arange(HIDDEN) == 0, 30000.0, op.Mul(x, 1000.0))
    result: Value = op.kernel("RmsNorm", large, op.weight("large_norm", "vector", HIDDEN), epsilon=1e-6)
    return result


def experts(op: KernelGraphBuilder, x: Value, scores: Value) -> Value:
    best, chosen = op.TopK(op.Reshape(scores, [-1, EXPERTS]), [CHOSEN], axis=-1, outputs=2)
    stacks = (
        op.weight("gate_up", "experts", EXPERTS, 2 * WIDTH, HIDDEN),
        op.weight("down", "experts", EXPERTS, HIDDEN, WIDTH),
    )
    plain = {"interleaved": 0, "alpha": 1.0, "beta": 0.0, "limit": 0.0}
    tokens = op.Reshape(x, [-1, HIDDEN])
    mixed = op.kernel("Experts", tokens, chosen, op.Softmax(best, axis=-1), *stacks, k=CHOSEN, **plain)
    result: Value = op.Reshape(mixed, op.Shape(x))
    return result


def delta_net(op: KernelGraphBuilder, x: Value, scores: Value) -> Value:
    channels = (2 * KV_HEADS + HEADS) * WIDTH
    taps = op.weight("convolution", "vector", channels, 1, 4)
    qkv = op.kernel("CausalConv", op.linear(x, "qkv", channels), taps, groups=KV_HEADS)
    log_decay = op.Mul(op.Softplus(op.linear(x, "decay", HEADS)), -0.05)
    strength = op.Sigmoid(op.linear(x, "strength", HEADS))
    heads = {"key_heads": KV_HEADS, "value_heads": HEADS, "key_width": WIDTH, "value_width": WIDTH}
    read = op.kernel("DeltaRule", qkv, log_decay, strength, **heads)
    result: Value = op.Reshape(op.Mul(read, 8.0), [0, 0, HIDDEN])
    return result


def language_model(mixer: Mixer, window: int, layers: int, *, has_images: bool) -> ir.Model:
    """Return a model whose layers attend within that window, or to everything for 0, and then mix."""
    op, chunk = KernelGraphBuilder(), ["batch_size", "seq_len"]
    ids = ir.val("input_ids", ir.DataType.INT64, chunk)
    positions = ir.val("position_ids", ir.DataType.INT64, [4, *chunk] if has_images else chunk)
    inputs, outputs = [ids, positions], []
    hidden = op.kernel("Embedding", ids, op.weight("embedding", "embedding", VOCABULARY, HIDDEN))
    if has_images:
        features = ir.val("vision_embeds", ir.DataType.FLOAT, ["vision_batch_size", "vision_size", HIDDEN])
        first = ir.val("image_idx", ir.DataType.INT64, [1, 1])
        is_image, rows, following = op.kernel("ImageRows", ids, first, token=VISION.image_token_id, outputs=3)
        hidden = op.Where(is_image, op.Gather(op.Reshape(features, [-1, HIDDEN]), rows), hidden)
        inputs = [ids, features, positions, first]
        outputs = [_output(following, "image_idx_output", [1, 1], ir.DataType.INT64)]
    frequencies = np.tile(1e4 ** -np.linspace(0, 1, WIDTH // 2, endpoint=False), 2).tolist()
    axes = [column % (3 if has_images else 1) for column in range(WIDTH // 2)] * 2
    turned = op.at_least(op.cut(positions, 0, 1) if has_images else op.Unsqueeze(positions, [0]), 0)
    cos, sin = op.kernel(
        "Angles", turned, frequencies=frequencies, axes=axes, scale=1.0, positions=0, outputs=2
    )
    # Scores that are looked up are the same on a card, so no near-tie can make it choose other experts.
    scores = op.kernel("Embedding", ids, op.weight("scores", "embedding", VOCABULARY, EXPERTS))
    for index in range(layers):
        hidden = op.kernel("Layer", hidden, cos, sin, scores, kind="Layer0", prefix="", index=index)
    logits = op.linear(op.kernel("LastToken", hidden), "output", VOCABULARY)
    outputs.insert(0, _output(logits, "logits", ["batch_size", 1, VOCABULARY]))
    return ir.Model(op.graph(inputs, outputs, _DECODER.name), ir_version=8, functions=[_layer(mixer, window)])


def tower() -> ir.Model:
    """Return a vision tower that places its patches, lets them attend to each other, and merges them."""
    op, merge = KernelGraphBuilder(), VISION.merge_size
    pixels = ir.val("pixel_values", ir.DataType.FLOAT, ["grid_height", "grid_width"])
    grid = ir.val("image_grid_thw", ir.DataType.INT64, ["batch_size", "time", "grid_h", "grid_w"])
    corners, weights = op.kernel("PatchNeighbours", grid, merge=merge, side=_TABLE_SIDE, outputs=2)
    places = op.kernel("Embedding", corners, op.weight("places", "embedding", _TABLE_SIDE**2, HIDDEN))
    place = op.kernel("Sum", op.Mul(places, op.Unsqueeze(weights, [2])), rank=3, axes=[1], keepdims=0)
    hidden = op.Add(op.kernel("Linear", pixels, op.weight("patches", "matrix", HIDDEN, PATCH_WIDTH)), place)
    x = op.LayerNormalization(hidden, op.weight("norm", "vector", HIDDEN), axis=-1)
    heads = (op.Reshape(op.linear(x, name, HIDDEN), [-1, HEADS, WIDTH]) for name in ("query", "key", "value"))
    hidden = op.Add(hidden, op.kernel("PatchAttention", *heads, heads=HEADS, scale=WIDTH**-0.5))
    merged = op.kernel("Gelu", op.Reshape(hidden, [1, -1, merge**2 * HIDDEN]), tanh=1)
    features = op.kernel("Linear", merged, op.weight("merger", "matrix", HIDDEN, merge**2 * HIDDEN))
    outputs = [_output(features, "vision_embeds", ["batch_size", "vision_size", HIDDEN])]
    return ir.Model(op.graph([pixels, grid], outputs, TOWER.name), ir_version=8)


def _output(value: Value, name: str, shape: list[Any], dtype: ir.DataType = ir.DataType.FLOAT) -> Value:
    value.name, value.dtype, value.shape = name, dtype, ir.Shape(shape)
    return value


def _layer(mixer: Mixer, window: int) -> ir.Function:
    op = KernelGraphBuilder()
    hidden, cos, sin, scores = inputs = [op.input("input") for _ in range(4)]
    x = op.kernel("RmsNorm", hidden, op.weight("norm", "vector", HIDDEN), epsilon=1e-6)
    query, key = (
        op.kernel("Rotate", op.linear(x, name, heads * WIDTH), cos, sin, heads=heads, width=WIDTH)
        for name, heads in (("query", HEADS), ("key", KV_HEADS))
    )
    shape = {"heads": HEADS, "kv_heads": KV_HEADS, "key_width": WIDTH, "value_width": WIDTH, "window": window}
    value = op.linear(x, "value", KV_HEADS * WIDTH)
    attended = op.kernel("Attention", query, key, value, scale=WIDTH**-0.5, softcap=0.0, **shape)
    result = op.Add(op.Mul(attended, 4.0), mixer(op, x, scores))
    return ir.Function(KERNELS, "Layer0", graph=op.graph(inputs, [result], "Layer0"), attributes=())


class SeededWeights(WeightSource):
    """Gives each weight normal values that depend on its name alone, and that keep activations near 1."""

    def __init__(self) -> None:
        pass

    def demanded(self, spec: WeightSpec) -> None:
        return None

    def packed_as(self, spec: WeightSpec) -> None:
        return None

    def read(self, spec: WeightSpec, rows: range) -> np.ndarray:
        values = np.random.RandomState(zlib.crc32(spec.parameters[0].encode())).standard_normal(spec.shape)
        is_multiplied = spec.role != "embedding" and len(spec.shape) > 1
        scale = spec.shape[-1] ** -0.5 if is_multiplied else 1
        return (values[rows.start : rows.stop] * scale).astype(np.float32)
