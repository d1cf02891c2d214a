"""State that sums up all earlier tokens, and so must be cleared when a row starts a new sequence.

Such a state cannot forget a token. So in a program that checks guesses, a *short* run, of at most one token
and its guesses, leaves the state as it is, and keeps its inputs *pending* beside it. The position at which
the next run starts tells how many of them stay, and that run first folds those into the state. A caller thus
drops tokens just as it does from keys and values: it goes on from an earlier position.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import LayerScope, MainScope
from stages.lib.ir.states import RECURRENT, State
from stages.lib.targets.shared.kernels import tokens

SHORT_OR_LONG = "The first for a decode step with any guesses, and the second for a longer chunk."
"""This is the doc string of each such Where, by which a target that fixes the shapes finds it."""
_WRAP = 256
"""A length is stored modulo this, since bf16 holds no more whole numbers."""

Keep = Callable[[Value], None]
Inputs = Sequence[tuple[Value, int]]
"""An op's inputs, which are [batch, seq, width], each with its width."""
Advance = Callable[..., tuple[Value, Value]]
"""Takes a state, whether each token is real, and the inputs. Gives the tokens' reads and the new state."""


def through_state(
    op: LayerScope, shape: tuple[int, ...], inputs: Inputs, advance: Advance, short: Advance | None = None
) -> Value:
    """Return what the chunk's tokens read from a recurrent state. `short` is `advance` for a short run."""

    def fold(state: Value, count: Value, *pending: Value) -> Value:
        stays = op.Less(np.arange(op.options.forms.context.longest_step)[:, None], count)
        return (short or advance)(state, stays, *(op.Where(stays, x, 0.0) for x in pending))[1]

    state, keep = recall(op, RECURRENT, shape, inputs, fold)
    reads, state = advance(state, op.shared(tokens.is_real), *(x for x, _ in inputs))
    keep(state)
    return reads


def recall(
    op: LayerScope, state: State, shape: tuple[int, ...], inputs: Inputs, fold: Callable[..., Value]
) -> tuple[Value, Keep]:
    """Return the state of this chunk's rows, and a function that takes their new state.

    `fold` takes a state, a count [batch, 1, 1] and an earlier run's inputs. It returns the state after so
    many of those tokens.
    """
    stored, keep = _stored(op, state, *shape)
    if (room := op.options.forms.context.longest_step) == 1:
        return stored, keep
    given, widths = zip(*inputs, strict=True)
    pending, hold = _stored(op, state.pending, 1, room, sum(widths))
    chunk = op.Concat(*(op.cut(x, 1, 0, room) for x in given), axis=2)
    filled = op.cut(op.Pad(chunk, [0, 0, 0, 0, room, 0]), 1, 0, room)
    hold(op.Where(op.shared(_is_idle), pending, op.Unsqueeze(filled, [1])))
    spans = itertools.pairwise(itertools.accumulate(widths, initial=0))
    pending = op.Squeeze(pending, [1])
    settled = fold(stored, _staying(op, state), *(op.cut(pending, 2, *span) for span in spans))
    return settled, lambda new: keep(short_or_long(op, op.Gather(op.Shape(given[0]), 1), settled, new))


def short_or_long(op: LayerScope, seq_len: Value, short: Value, long: Value) -> Value:
    """Choose by the chunk's length, which is constant in each specialization of a program."""
    chosen: Value = op.Where(_is_short(op, seq_len, op.options.forms.context.longest_step), short, long)
    op.nodes[-1].doc_string = SHORT_OR_LONG
    return chosen


def _stored(op: LayerScope, state: State, *shape: int) -> tuple[Value, Keep]:
    stored, access = op.state(state, *shape), op.options.state_access
    slots = tokens.slots_of(op)
    own = stored if slots is None else access.read_slots(op, stored, slots, state.name, *shape)

    def keep(new: Value) -> None:
        if slots is not None:
            new = access.write_slots(op, stored, slots, new, state.name, *shape)
        op.retain(state, new)

    return op.Where(op.shared(tokens.starts_afresh), 0.0, own), keep


def _staying(op: LayerScope, state: State) -> Value:
    """Return how many pending tokens lie before the chunk, as [batch, 1, 1]. An idle row folds in none."""
    length, keep = _stored(op, state.length, 1, 1, 1)
    is_idle = op.shared(_is_idle)
    keep(op.Where(is_idle, length, op.shared(_settled_length)))
    # The memory of a slot that has never run may hold anything.
    ahead = op.Sub(op.shared(_start), op.to_int(op.Where(is_idle, 0.0, length)))
    return op.Squeeze(op.at_most(op.Mod(ahead, _WRAP), op.options.forms.context.longest_step), [3])


def _is_short(op: GraphBuilder, seq_len: Value, longest: int) -> Value:
    return op.Equal(seq_len, 1) if longest == 1 else op.Less(seq_len, longest + 1)


def _is_idle(main: MainScope) -> Value:
    return main.Unsqueeze(main.Less(main.once(tokens.first_position), 0), [2, 3])


def _start(main: MainScope) -> Value:
    """Return each row's first position as [batch, 1, 1, 1], with a wrap more so that no length exceeds it."""
    return main.Unsqueeze(main.Add(main.at_least(main.once(tokens.first_position), 0), _WRAP), [2, 3])


def _settled_length(main: MainScope) -> Value:
    """Return how many tokens the state sums up after this run, as it is stored."""
    seq_len, longest = main.dim(main.once(tokens.positions), 1), main.options.forms.context.longest_step
    added = main.Mul(main.once(tokens.real_count), main.Where(_is_short(main, seq_len, longest), 0, 1))
    return main.to_float(main.Mod(main.Add(main.once(_start), main.Unsqueeze(added, [3])), _WRAP))
