"""Runs given tokens through a program, to learn how likely it finds them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span

MOST_ROWS = 128
"""Logits are asked for in pieces of at most this many tokens of a slot, since each is a whole vocabulary."""


class Pair(NamedTuple):
    """A context, and a continuation whose tokens are predicted. Neither is empty."""

    context: Sequence[int]
    continuation: Sequence[int]


class Piece(NamedTuple):
    """The logits that predict some consecutive tokens of one pair's continuation."""

    pair: int
    tokens: slice
    logits: np.ndarray


def predict(sequences: Sequences, pairs: Sequence[Pair]) -> Iterator[Piece]:
    """Yield the logits for every continuation's tokens. All slots are used, and a context is run once."""
    sharing = defaultdict(list)
    for index, pair in enumerate(pairs):
        # Pairs that share a context take turns in one slot, which does not pay for a token or two.
        sharing[tuple(pair.context) if len(pair.context) > 2 else index].append(index)
    groups = sorted(sharing.values(), key=lambda group: -sum(map(len, pairs[group[0]])))
    for start in range(0, len(groups), sequences.slots):
        yield from _predict_groups(sequences, pairs, groups[start : start + sequences.slots])


def log_probabilities(logits: np.ndarray, token_ids: Sequence[int]) -> np.ndarray:
    """Return the log-probability that each row of logits gives its token."""
    with np.errstate(all="ignore"):
        shifted = logits - logits.max(-1, keepdims=True)
        return shifted[np.arange(len(logits)), token_ids] - np.log(np.exp(shifted).sum(-1, dtype=np.float64))


def _predict_groups(sequences: Sequences, pairs: Sequence[Pair], groups: list[list[int]]) -> Iterator[Piece]:
    sequences.release_all()
    # A context's last token is run with each continuation, since it predicts that one's first token.
    prefixes = {slot: Span(pairs[group[0]].context[:-1]) for slot, group in enumerate(groups)}
    sequences.extend({slot: prefix for slot, prefix in prefixes.items() if len(prefix)})
    snapshots = {slot: sequences.snapshot(slot) for slot, group in enumerate(groups) if len(group) > 1}
    step = min(sequences.chunk_length, MOST_ROWS)
    for turn in range(max(map(len, groups))):
        chosen = {slot: group[turn] for slot, group in enumerate(groups) if turn < len(group)}
        for slot in chosen if turn else ():
            sequences.restore(slot, snapshots[slot])
        spans = {s: Span([pairs[i].context[-1], *pairs[i].continuation[:-1]]) for s, i in chosen.items()}
        for start in range(0, max(map(len, spans.values())), step):
            chunks = {slot: span[start : start + step] for slot, span in spans.items() if start < len(span)}
            for slot, logits in sequences.extend(chunks, "all").items():
                yield Piece(chosen[slot], slice(start, start + len(logits)), logits)
