"""Compiles a fixed set of adapters into a graph with static shapes, in the form that QEfficient gives it.

Each adapted parameter has constant stacks of A, B and the scale, from which a row gathers those of its
`lora_ids`. The first of a stack is the base model's, and is zero. Zeros also fill up the smaller ranks, and
stand for a parameter that an adapter leaves alone.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from stages.errors import InputError
from stages.lib.ir.factors import Factors, Update, numbered
from stages.lib.ir.interface import LORA_IDS
from stages.lib.ir.scope import Dialect, LayerCall, LayerScope, Lowering, MainScope, Scope
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.sizes import format_size

_MOST_BYTES = 2**31 - 2**27
"""The stacks lie in the graph's own file, which ONNX limits to 2 GB."""


def with_adapters(dialect: Dialect, adapters: Mapping[str, Path]) -> Dialect:
    """Return the dialect with linear layers that also apply the adapters."""
    stacks = _Stacks(adapters)
    adapted = {name: partial(_adapted, dialect.kernels[name], stacks) for name in dialect.linear_ops}
    return replace(dialect, kernels={**dialect.kernels, **adapted})


class _Stacks:
    def __init__(self, adapters: Mapping[str, Path]) -> None:
        self._count, self._bytes = 1 + len(adapters), 0
        self._factors: dict[str, dict[int, Factors]] = defaultdict(dict)
        for number, _, factors in numbered(adapters):
            self._factors[factors.update.parameter][number] = factors

    def widest(self, matrix: WeightSpec, parameter: str) -> Update | None:
        """Return the update of the largest rank that any layer has for a parameter of this kind of layer."""
        named = (own for name, own in self._factors.items() if name.endswith(parameter))
        updates = [each.update for own in named for each in own.values()]
        alike = (each for each in updates if each.matrix.endswith(matrix.parameters[0]))
        fitting = (each for each in alike if (each.matrix_rows, each.shape[1]) == matrix.shape)
        return max(fitting, key=lambda update: update.rank, default=None)

    def supply(self, parameter: str, like: Update, main: MainScope, layer: LayerCall) -> list[Value]:
        name, (outputs, inputs) = layer.prefix * parameter.startswith(".") + parameter, like.shape
        labels = [f"{name}.lora_{each}" for each in ("A", "B", "scale")]
        if labels[0] not in main.initializers:
            a = np.zeros((self._count, 1, inputs, like.rank), np.float16)
            b = np.zeros((self._count, 1, like.rank, outputs), np.float16)
            scale = np.zeros((self._count, 1, 1, 1), np.float32)
            for number, (update, own_a, own_b) in self._factors.get(name, {}).items():
                a[number, 0, :, : update.rank], b[number, 0, : update.rank] = (
                    own_a.floats().T,
                    own_b.floats().T,
                )
                scale[number] = update.scale
            self._count_bytes(a.nbytes + b.nbytes)
            arrays: list[np.ndarray] = [a, b, scale]
            for label, array in zip(labels, arrays, strict=True):
                main.initializers[label] = ir.val(label, const_value=ir.tensor(array, name=label))
        *factors, scales = (main.initializers[label] for label in labels)
        return [*(main.once(MainScope.to_float, each) for each in factors), scales]

    def _count_bytes(self, more: int) -> None:
        self._bytes += more
        if self._bytes > _MOST_BYTES:
            raise InputError(
                f"The adapters take over {format_size(_MOST_BYTES)}, which is all that one compiled graph "
                "can hold. Give fewer in model.adapters."
            )


def _adapted(
    lowering: Lowering,
    stacks: _Stacks,
    op: Scope,
    x: Value,
    matrix: WeightSpec,
    bias: WeightSpec | None = None,
    **columns: int,
) -> Value:
    """Lower a linear layer, or its `columns` from a start to a stop, and add the updates of those columns."""
    result: Value = lowering(op, x, matrix, bias, **columns)
    start, stop = columns.get("start", 0), columns.get("stop", matrix.shape[0])
    for parameter in matrix.parameters if isinstance(op, LayerScope) else ():
        if (update := stacks.widest(matrix, parameter)) is None:
            continue
        first, end = update.first_row, update.first_row + update.shape[0]
        if max(first, start) >= min(end, stop):
            continue
        change = _change(op, x, update, *op.supplied(parameter, partial(stacks.supply, parameter, update)))
        if first < start or end > stop:
            change = op.cut(change, 2, max(start - first, 0), stop - first)
        if first > start or end < stop:
            change = op.Pad(change, [0, 0, max(first - start, 0), 0, 0, max(stop - end, 0)])
        result = op.Add(result, op.Reshape(change, op.Shape(result)))
    return result


def _change(op: Scope, x: Value, update: Update, a: Value, b: Value, scale: Value) -> Value:
    """Return what the rows' adapters add, as [batch, tokens, outputs]."""
    ids, inputs = op.shared(_lora_ids), update.shape[1]

    def chosen(stack: Value, rows: int) -> Value:
        places = op.value(np.arange(rows)[None, None])
        picked: Value = op.Squeeze(op.options.state_access.read(op, stack, ids, places), [1])
        return picked

    by_row = op.Reshape(x, op.Concat(op.dim(ids, 0), [-1, inputs], axis=0))
    reduced = op.Mul(op.MatMul(by_row, chosen(a, inputs)), chosen(scale, 1))
    change: Value = op.MatMul(reduced, chosen(b, update.rank))
    return change


def _lora_ids(main: MainScope) -> Value:
    return main.inputs.setdefault(LORA_IDS, ir.val(LORA_IDS, ir.DataType.INT64, ["batch_size", 1]))
