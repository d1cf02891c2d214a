"""The two ways in which our operators find a run's sequences and their state: in rows, or in pools."""

import math
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir import paging
from stages.lib.ir.interface import SEQUENCE_LENGTHS
from stages.lib.ir.scope import LayerScope, MainScope, Scope
from stages.lib.ir.states import KEYS, VALUES, State
from stages.lib.parts import MOST_TENTATIVE
from stages.lib.targets.shared.kernels import rotary, tokens

_LINE = 32
"""A layer's state starts at a multiple of so many elements, which is the start of a cache line."""
_USED = "used"


class PaddedRows:
    """Keeps the plain graph's ports, with a padded row for each slot. It can stand beside stock operators."""

    def cache(self, op: LayerScope, heads: int, width: int, window: int) -> Sequence[Value | None]:
        """Return attention's inputs from the spans on."""
        keys, values = (op.state(state, heads, "ctx_len", width) for state in (KEYS, VALUES))
        return op.shared(_spans_of_rows), None, keys, None, values

    def recurrent(
        self, op: LayerScope, state: State, shape: Sequence[int], token_width: int
    ) -> Sequence[Value | None]:
        """Return a recurrent operator's inputs from the spans on. A tentative token takes `token_width`."""
        return op.shared(_spans_of_rows), op.state(state, *shape)

    def last_tokens(self, op: Scope, hidden: Value) -> Value:
        return tokens.last_tokens(op, hidden)

    def by_length(self, op: Scope, short: Value, long: Value, *, length: int) -> Value:
        return rotary.by_length(op, short, long, length=length)


class Pools(PaddedRows):
    """Gives the graph the ports of `stages.lib.ir.paging`. All of a run's tokens make up one row."""

    def cache(self, op: LayerScope, heads: int, width: int, window: int) -> Sequence[Value | None]:
        pool, size = f"{paging.PAGES}.{window}", heads * paging.PAGE_TOKENS * width
        table = op.shared(_port, f"{paging.PAGE_TABLE}.{window}", "spans", f"listed_pages_{window}")
        return _spans(op), table, *_region(op, pool, KEYS, size), *_region(op, pool, VALUES, size)

    def recurrent(
        self, op: LayerScope, state: State, shape: Sequence[int], token_width: int
    ) -> Sequence[Value | None]:
        settled = _region(op, paging.STATES, state, math.prod(shape))
        return _spans(op), *settled, *_region(op, paging.PENDING, state, MOST_TENTATIVE * token_width)

    def last_tokens(self, op: Scope, hidden: Value) -> Value:
        return op.Gather(hidden, op.shared(_port, paging.LOGIT_TOKENS, "kept_tokens"), axis=1)

    def by_length(self, op: Scope, short: Value, long: Value, *, length: int) -> Value:
        lengths = op.shared(_port, SEQUENCE_LENGTHS, "batch_size", "seq_len")
        return op.Where(op.Unsqueeze(op.Greater(lengths, length), [2]), long, short)


def _spans_of_rows(main: MainScope) -> Value:
    ids = main.inputs["input_ids"]
    rows = main.Unsqueeze(main.count(main.dim(ids, 0)), [1])
    counts, none = main.Squeeze(main.once(tokens.real_count), [2]), main.Mul(rows, 0)
    positions = main.Max(main.once(tokens.first_position), 0)
    return main.Concat(main.Mul(rows, main.dim(ids, 1)), counts, positions, rows, none, none, axis=1)


def _spans(op: Scope) -> Value:
    return op.shared(_port, paging.SPANS, "spans", len(paging.SpanRow._fields))


def _port(main: MainScope, name: str, *shape: int | str) -> Value:
    return main.inputs.setdefault(name, ir.val(name, ir.DataType.INT64, shape))


def _region(op: LayerScope, pool: str, state: State, size: int) -> Sequence[Value]:
    """Return a pool, and the offset of this layer's `size` elements in each of its entries."""

    def supply(main: MainScope, layer: int) -> Sequence[Value]:
        offset = main.once(_reserve, pool, size, (state, layer))
        return main.inputs[pool], offset

    return op.supplied((pool, state), lambda main, layer: supply(main, layer.index))


def _reserve(main: MainScope, pool: str, size: int, owner: tuple[State, int]) -> Value:
    """Widen the pool's entries, and return where the new part starts. It is called once for each owner."""
    port = main.inputs.setdefault(pool, ir.val(pool, ir.DataType.FLOAT))
    offset = port.meta.get(_USED, 0)
    port.meta[_USED] = used = offset + size + -size % _LINE
    # The elements of a page may become float16, which takes two bytes.
    port.shape = ir.Shape([f"{pool}_entries", used + -used % (paging.ENTRY_ALIGNMENT // 2)])
    return main.value(offset)
