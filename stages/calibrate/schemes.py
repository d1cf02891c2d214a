"""Gives each surveyed weight the scheme that loses least within the size."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stages.calibrate.candidates import SMALLEST_BLOCK
from stages.calibrate.findings import WeightFinding
from stages.errors import InputError
from stages.lib.ir.data_file import most_bytes
from stages.lib.ir.scheme_choice import SchemeChooser, copy_for_drafts
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.blocks import Blocks, Shape
from stages.lib.quantize.schemes import Scheme

_GRAINS = 1 << 16
"""The spare bytes are shared out in this many equal parts."""


@dataclass(frozen=True)
class Option:
    """One way to store a weight, or several weights that a kernel op takes together."""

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


def choose_schemes(
    findings: Sequence[WeightFinding],
    specs: Sequence[WeightSpec],
    plain: SchemeChooser,
    tower_bytes: int,
    max_bytes: int | None,
    draft_output: WeightSpec | None = None,
) -> dict[WeightFinding, Scheme]:
    """Return the scheme of each weight that is calibrated. The other `specs` are left to `plain`."""
    found = {finding.spec.parameters: finding for finding in findings}
    groups, menus, fixed, plain_bytes = [], [], tower_bytes, tower_bytes
    for group in taken_together(specs):
        scheme = plain.choose(group)
        plain_bytes += padded_size(group, scheme, draft_output)
        own = list(dict.fromkeys(found[spec.parameters] for spec in group if spec.parameters in found))
        is_whole = all(spec.parameters in found for spec in group)
        if is_whole and plain.source.packed_as(group[0]) != scheme:  # Packed rows are not rounded twice.
            groups.append(own)
            menus.append(_menu(group, own, plain, draft_output))
        else:
            fixed += padded_size(group, scheme, draft_output)
    least = fixed + smallest_size(menus)
    if max_bytes is not None and max_bytes < least:
        raise InputError(
            f"quantize.max_size is {max_bytes / 1e6:g}MB, but this model's weights take more even at 4 bits. "
            f"Give {math.ceil(least / 1e4) / 100:g}MB or more."
        )
    chosen = allocate(menus, (max_bytes or max(plain_bytes, least)) - fixed)
    return {finding: option.scheme for own, option in zip(groups, chosen, strict=True) for finding in own}


def taken_together(specs: Sequence[WeightSpec]) -> list[list[WeightSpec]]:
    """Group the weights that share a scheme: the two of a module of experts, or uses of one parameter."""
    groups: dict[object, list[WeightSpec]] = defaultdict(list)
    for spec in specs:
        groups[spec.parameters[0].rpartition(".")[0] if spec.role == "experts" else spec.parameters].append(
            spec
        )
    return list(groups.values())


def _menu(
    group: Sequence[WeightSpec],
    findings: Sequence[WeightFinding],
    plain: SchemeChooser,
    draft_output: WeightSpec | None,
) -> list[Option]:
    losses = [dict(finding.losses) for finding in findings]
    offered = offered_blocks(group, losses[0], plain)
    options = [
        Option(blocks, padded_size(group, blocks, draft_output), sum(each[blocks] for each in losses))
        for blocks in offered
    ]
    return [*options, Option(plain.floats, padded_size(group, plain.floats), 0)]


def offered_blocks(
    group: Sequence[WeightSpec], known: Iterable[Blocks], plain: SchemeChooser
) -> list[Blocks]:
    held = [blocks for blocks in known if plain.fits(group, blocks)]
    return [blocks for blocks in held if blocks.size > SMALLEST_BLOCK] or held


def stored(
    group: Sequence[WeightSpec], scheme: Scheme, draft_output: WeightSpec | None
) -> list[tuple[Shape, Scheme]]:
    """Return what export stores for these weights, if they get this scheme."""
    tensors: list[tuple[Shape, Scheme]] = [(spec.shape, scheme) for spec in group]
    if draft_output and draft_output in group and (copy := copy_for_drafts(scheme)):
        tensors.append((draft_output.shape, copy))
    return tensors


def padded_size(group: Sequence[WeightSpec], scheme: Scheme, draft_output: WeightSpec | None = None) -> int:
    return sum(most_bytes(*tensor) for tensor in stored(group, scheme, draft_output))
