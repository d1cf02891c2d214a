"""Shares a number of bytes among weights, so that they lose least together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stages.lib.quantize.schemes import Scheme

_GRAINS = 1 << 16
"""The spare bytes are shared out in this many equal parts."""


@dataclass(frozen=True)
class Option:
    """One way to store a weight, or several weights that a kernel takes together."""

    scheme: Scheme
    size: int
    loss: float


def smallest_size(menus: Sequence[Sequence[Option]]) -> int:
    return sum(min(option.size for option in menu) for menu in menus)


def allocate(menus: Sequence[Sequence[Option]], budget: int) -> list[Option]:
    """Return one option of each menu, for the least loss within a budget that holds the smallest.

    This is the multiple-choice knapsack problem, solved by dynamic programming with sizes rounded up.
    """
    grain = max(1, -(-(budget - smallest_size(menus)) // _GRAINS))
    room = (budget - smallest_size(menus)) // grain
    best, choices, extras = np.zeros(room + 1), [], []
    for menu in menus:
        least = min(option.size for option in menu)
        extras.append([-(-(option.size - least) // grain) for option in menu])
        totals = np.full((len(menu), room + 1), np.inf)
        for total, option, extra in zip(totals, menu, extras[-1], strict=True):
            total[extra:] = best[: max(0, room + 1 - extra)] + option.loss
        choices.append(totals.argmin(0).astype(np.uint8))
        best = totals.min(0)
    chosen = []
    for menu, choice, extra_of in zip(menus[::-1], choices[::-1], extras[::-1], strict=True):
        chosen.append(menu[choice[room]])
        room -= extra_of[choice[room]]
    return chosen[::-1]
