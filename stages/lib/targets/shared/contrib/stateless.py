"""Lowers the kernel ops that have neither state nor weights."""

from collections.abc import Sequence

from onnx_ir import Value

from stages.lib.ir.scope import MainScope, Scope
from stages.lib.targets.shared.contrib import CONTRIB


def gelu(op: Scope, x: Value, *, tanh: int) -> Value:
    return op.emit("FastGelu" if tanh else "Gelu", x, domain=CONTRIB)


def total(op: Scope, x: Value, *, rank: int, axes: Sequence[int], keepdims: int) -> Value:
    return op.ReduceSum(x, list(axes), keepdims=keepdims)


def patch_attention(op: Scope, *chunk: Value, heads: int, scale: float) -> Value:
    flat = [op.Unsqueeze(op.Flatten(x), [0]) for x in chunk]
    return op.Squeeze(op.MultiHeadAttention(*flat, domain=CONTRIB, num_heads=heads, scale=scale), [0])


def rotate(op: Scope, x: Value, cos: Value, sin: Value, *, heads: int, width: int, turned: int = 0) -> Value:
    """Rotate each head. The operator looks angles up by position, so it gets a row for each token."""
    turned = turned or width
    tables = [op.Flatten(op.cut(table, 2, 0, turned // 2), axis=2) for table in (cos, sin)]
    return op.RotaryEmbedding(
        x, op.shared(_token_numbers), *tables, domain=CONTRIB, num_heads=heads, rotary_embedding_dim=turned
    )


def _token_numbers(main: MainScope) -> Value:
    ids = main.inputs["input_ids"]
    return main.Reshape(main.Range(0, main.Size(ids), 1), main.Shape(ids))
