"""Makes language models of one tiny layer out of kernel ops, with seeded weights and without a checkpoint."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.weight_source import WeightSource
from stages.lib.ir.weight_spec import KERNELS, WeightSpec
from stages.lib.models.facts import Layout, ModelFacts, Sizes
from stages.lib.quantize.precision import Role

VOCABULARY, HIDDEN, HEADS, KV_HEADS, WIDTH, WINDOW = 256, 128, 4, 2, 32, 24
EXPERTS, CHOSEN = 8, 2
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
    layout=Layout(hidden=HIDDEN, heads=HEADS, kv_heads=KV_HEADS, head_width=WIDTH, experts_per_token=CHOSEN),
)
"""This is as much of a tiny model's facts as the choice of forms reads."""


class Kernels(GraphBuilder):
    """Builds a graph of kernel ops, as transform would leave it."""

    def kernel(self, name: str, *inputs: Any, **attributes: Any) -> Any:
        return self.emit(name, *inputs, domain=KERNELS, **attributes)

    def weight(self, name: str, role: Role, *shape: int) -> Any:
        return self.kernel("Weight", spec=WeightSpec((name,), shape, role).encode().decode())

    def linear(self, x: Value, name: str, columns: int) -> Any:
        return self.kernel("Linear", x, self.weight(name, "matrix", columns, HIDDEN))


Mixer = Callable[[Kernels, Value, Value], Value]
"""Takes the hidden state and the tokens' scores for the experts, and gives what is added to the former."""


def nothing(op: Kernels, x: Value, scores: Value) -> Value:
    return x


def experts(op: Kernels, x: Value, scores: Value) -> Value:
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


def delta_net(op: Kernels, x: Value, scores: Value) -> Value:
    channels = (2 * KV_HEADS + HEADS) * WIDTH
    taps = op.weight("convolution", "vector", channels, 1, 4)
    qkv = op.kernel("CausalConv", op.linear(x, "qkv", channels), taps, groups=KV_HEADS)
    log_decay = op.Mul(op.Softplus(op.linear(x, "decay", HEADS)), -0.05)
    strength = op.Sigmoid(op.linear(x, "strength", HEADS))
    heads = {"key_heads": KV_HEADS, "value_heads": HEADS, "key_width": WIDTH, "value_width": WIDTH}
    read = op.kernel("DeltaRule", qkv, log_decay, strength, **heads)
    result: Value = op.Reshape(op.Mul(read, 8.0), [0, 0, HIDDEN])
    return result


def language_model(mixer: Mixer, window: int) -> ir.Model:
    """Return a model whose layer attends within that window, or to everything for 0, and then mixes."""
    op = Kernels()
    ids, positions = (
        ir.val(name, ir.DataType.INT64, ["batch_size", "seq_len"]) for name in ("input_ids", "position_ids")
    )
    frequencies = np.tile(1e4 ** -np.linspace(0, 1, WIDTH // 2, endpoint=False), 2).tolist()
    turning = {"frequencies": frequencies, "axes": [0] * WIDTH, "scale": 1.0, "positions": 0}
    cos, sin = op.kernel("Angles", op.Unsqueeze(op.at_least(positions, 0), [0]), outputs=2, **turning)
    hidden = op.kernel("Embedding", ids, op.weight("embedding", "embedding", VOCABULARY, HIDDEN))
    # Scores that are looked up are the same on a card, so no near-tie can make it choose other experts.
    scores = op.kernel("Embedding", ids, op.weight("scores", "embedding", VOCABULARY, EXPERTS))
    hidden = op.kernel("Layer", hidden, cos, sin, scores, kind="Layer0", prefix="", index=0)
    logits = op.linear(op.kernel("LastToken", hidden), "output", VOCABULARY)
    logits.name, logits.dtype = "logits", ir.DataType.FLOAT
    logits.shape = ir.Shape(["batch_size", 1, VOCABULARY])
    return ir.Model(
        op.graph([ids, positions], [logits], "lang"), ir_version=8, functions=[_layer(mixer, window)]
    )


def _layer(mixer: Mixer, window: int) -> ir.Function:
    op = Kernels()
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

    def packed_as(self, spec: WeightSpec) -> None:
        return None

    def read(self, spec: WeightSpec, rows: range) -> np.ndarray:
        values = np.random.RandomState(zlib.crc32(spec.parameters[0].encode())).standard_normal(spec.shape)
        is_multiplied = spec.role != "embedding" and len(spec.shape) > 1
        scale = spec.shape[-1] ** -0.5 if is_multiplied else 1
        return (values[rows.start : rows.stop] * scale).astype(np.float32)
