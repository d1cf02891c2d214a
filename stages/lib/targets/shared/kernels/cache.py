"""The two ways to keep a layer's keys or values: every token's, or only those of a sliding window.

A token has a *position* in its sequence, and is stored at a *place* of the state. Attention reads the state
in blocks of places. No index is ever out of range.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx_ir import Value

from stages.lib.ir.forms import ContextForms
from stages.lib.ir.interface import COMP_CTX_LENGTHS
from stages.lib.ir.scope import LayerScope, MainScope
from stages.lib.ir.states import State
from stages.lib.targets.shared.kernels import tokens

EMPTY = 2**30
"""The position of a place that holds no token of the row. It lies ahead of every token, which hides it."""


@dataclass(frozen=True)
class StateBlock:
    """One of `count` equal blocks of a state. `window` is the state's length, or 0 if it has every token."""

    index: int
    count: int
    window: int = 0

    def held(self, main: MainScope) -> Value:
        """Return the position that each place holds once the chunk is written, as [batch, places]."""
        return main.once(_held_in_window if self.window else _held_in_full, self)


@dataclass(frozen=True)
class Displaced:
    """The tokens that a chunk pushes out of a window's state. Its earlier tokens still attend to them."""

    window: int

    def held(self, main: MainScope) -> Value:
        """Return the position that each token of the chunk displaces, as [batch, seq]."""
        return _or_empty(main, main.Sub(main.once(tokens.positions), self.window))


Block = StateBlock | Displaced
Reader = Callable[[Block], Value]
"""Gives a block's keys or values, as [batch, heads, places, width]."""


class FullCache:
    """Keeps each token at the place that is its position."""

    def __init__(self, op: LayerScope, context: ContextForms) -> None:
        self._op = op
        count = context.blocks(context.ctx_len)
        self.blocks: list[Block] = [StateBlock(index, count) for index in range(count)]

    def add(self, state: State, chunk: Value, heads: int, width: int) -> Reader:
        """Write a chunk [batch, heads, seq, width] into the state."""
        new = write_at_positions(self._op, state, chunk, heads, width)
        return lambda block: _read(self._op, new, block)


class WindowCache:
    """Keeps the latest tokens, each at its position modulo the state's length.

    That length is the window's, and in a program that checks guesses a few more. So a token that is dropped
    has overwritten only one that no later token attends to.
    """

    def __init__(self, op: LayerScope, context: ContextForms, attended: int) -> None:
        window = attended + context.spare_places
        self._op, self._window = op, window
        count = context.blocks(window)
        self.blocks: list[Block] = [*(StateBlock(n, count, window) for n in range(count)), Displaced(window)]

    def add(self, state: State, chunk: Value, heads: int, width: int) -> Reader:
        """Write a chunk [batch, heads, seq, width] into the state. It may be longer than the window.

        No place is spare, so padding writes back what it read. That also orders the one read of the old
        state before the write, as it must be where the two states share a buffer.
        """
        op, window = self._op, self._window
        access, slots = op.options.state_access, tokens.slots_of(op)
        old = op.state(replace(state, kind="window"), heads, window, width)
        places = op.shared(_window_places, window)
        before = access.read(op, old, slots, op.Unsqueeze(places, [1]))
        newest = op.GatherND(chunk, op.shared(_newest_columns, window, heads), batch_dims=2)
        is_real = op.Unsqueeze(op.cut(op.shared(tokens.is_real), 1, 0, window), [1])
        new = access.write(op, old, slots, places, op.Where(is_real, newest, before))
        op.retain(state, new)
        displaced = op.Slice(op.Concat(before, chunk, axis=2), [0], op.dim(chunk, 2), [2])
        return lambda block: displaced if isinstance(block, Displaced) else _read(op, new, block)


def write_at_positions(op: LayerScope, state: State, chunk: Value, heads: int, width: int) -> Value:
    """Write a chunk [batch, heads, seq, width] into a state that has every token, and return that state."""
    old = op.state(state, heads, "ctx_len", width)
    new = op.options.state_access.write(op, old, tokens.slots_of(op), op.shared(_full_places), chunk)
    op.retain(state, new)
    return new


def groups_of_places(main: MainScope, block: StateBlock, group: int) -> Value:
    """Return the run of `group` places that each of the block's lies in. None lies past the last run."""
    return main.Div(main.at_most(main.once(_places, block), main.Sub(main.once(read_length), 1)), group)


def _read(op: LayerScope, state: Value, block: Block) -> Value:
    assert isinstance(block, StateBlock)
    access = op.options.state_access
    is_cut_short = bool(op.options.forms.context.comp_ctx_lengths) and not block.window
    read = access.read_block if block.count > 1 else access.read if is_cut_short else access.read_all
    return read(op, state, tokens.slots_of(op), op.shared(_read_places, block))


def _read_places(main: MainScope, block: StateBlock) -> Value:
    """Return the places to read, as [batch, 1, places]. Place 0 stands in for the empty ones."""
    return main.Unsqueeze(main.Where(main.Equal(block.held(main), EMPTY), 0, main.once(_places, block)), [1])


def _places(main: MainScope, block: StateBlock) -> Value:
    """Return the block's places. The last of them may lie past the state's end, and are then empty."""
    offsets = main.once(_offsets, block.count, block.window)
    return main.Add(offsets, main.Mul(main.Shape(offsets), block.index)) if block.index else offsets


def _offsets(main: MainScope, count: int, window: int) -> Value:
    length = main.value([window]) if window else main.once(read_length)
    return main.count(main.Div(main.Add(length, count - 1), count) if count > 1 else length)


def read_length(main: MainScope) -> Value:
    """Return how many places of a full state this run reads, as a tensor of shape [1]."""
    if not main.options.forms.context.comp_ctx_lengths:
        return main.once(MainScope.context_length)
    main.inputs[COMP_CTX_LENGTHS] = ir.val(COMP_CTX_LENGTHS, ir.DataType.INT64, [COMP_CTX_LENGTHS])
    return main.dim(main.inputs[COMP_CTX_LENGTHS], 0)


def _full_places(main: MainScope) -> Value:
    """Return where each token is written, as [batch, seq]. Padding takes the last place; no token does."""
    positions = main.once(tokens.positions)
    return main.Where(main.Less(positions, 0), main.Sub(main.once(MainScope.context_length), 1), positions)


def _held_in_full(main: MainScope, block: StateBlock) -> Value:
    places = main.once(_places, block)
    return main.Where(main.Greater(places, main.once(tokens.last_position)), EMPTY, places)


def _held_in_window(main: MainScope, block: StateBlock) -> Value:
    places, last = main.once(_places, block), main.once(tokens.last_position)
    held = main.Sub(last, _distance(main, places, last, block.window))
    return main.Where(main.Less(places, block.window), _or_empty(main, held), EMPTY)


def _columns(main: MainScope, window: int) -> Value:
    """Return the indices of the chunk's first `window` tokens, which between them reach all its places."""
    return main.cut(main.count(main.dim(main.once(tokens.positions), 1)), 0, 0, window)


def _window_places(main: MainScope, window: int) -> Value:
    """Return the distinct places that the chunk is written at, as [batch, columns]."""
    first = main.Add(main.once(tokens.first_position), window)  # It is -1 in a row of padding.
    return main.Mod(main.Add(first, main.once(_columns, window)), window)


def _newest_columns(main: MainScope, window: int, heads: int) -> Value:
    """Return the chunk's last token to fall on each of those places, as [batch, heads, columns, 1]."""
    last = main.once(tokens.last_column)
    newest = main.Sub(last, _distance(main, main.once(_columns, window), last, window))
    return main.Expand(main.Unsqueeze(main.at_least(newest, 0), [1, 3]), [1, heads, 1, 1])


def _distance(main: MainScope, start: Value, stop: Value, window: int) -> Value:
    """Return the steps from `start` to `stop` around the window. The dividend is never negative."""
    return main.Mod(main.Sub(main.Add(stop, 2 * window), start), window)


def _or_empty(main: MainScope, positions: Value) -> Value:
    return main.Where(main.Less(positions, 0), EMPTY, positions)
