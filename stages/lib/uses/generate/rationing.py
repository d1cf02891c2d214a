"""Chooses what an emulator gets of the trials and passages, since it has time for only a few runs."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from stages.lib.probes.inputs import SHORT_PROBE, Passage
from stages.lib.uses.generate.trials import Trial

_STEPS = 2
"""The second decode step reads the state that the first one wrote."""


def ration(
    trials: Sequence[Trial], passages: Sequence[Passage], runs: int, chunk: int
) -> tuple[list[Trial], list[Passage]]:
    """Return trials that take up to two thirds of the runs, and passages that take the rest.

    However few runs there are, that is one trial of text, one with an image, and one passage.
    """

    def chunks(tokens: int) -> int:
        return -(-tokens // chunk)

    def cost(trial: Trial) -> int:
        ends = itertools.pairwise((-1, *trial.stops))
        return sum(chunks(stop - before) for before, stop in ends)

    short = [t if t.probe.stops_at_all else replace(t, stops=t.stops[: 1 + _STEPS]) for t in trials]
    text = max((t for t in short if not t.probe.grids), key=lambda trial: trial.name == SHORT_PROBE)
    chosen = [text, *[trial for trial in short if trial.probe.grids][:1]]
    for trial in sorted(short, key=lambda trial: (not trial.probe.stops_at_all, -trial.length)):
        if trial not in chosen and sum(map(cost, [*chosen, trial])) <= runs * 2 // 3:
            chosen.append(trial)
    by_kind = [list(group) for _, group in itertools.groupby(passages, lambda passage: passage.kind)]
    in_turn = [passage for each in itertools.zip_longest(*by_kind) for passage in each if passage]
    each = chunks(len(passages[0].token_ids)) if passages else 1
    return chosen, in_turn[: max(1, (runs - sum(map(cost, chosen))) // each)]
