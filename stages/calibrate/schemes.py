"""Gives each surveyed weight the scheme that loses least within the size."""

import math
from collections import defaultdict
from collections.abc import Sequence

from stages.calibrate.allocation import Option, allocate, smallest_size
from stages.calibrate.candidates import SMALLEST_BLOCK
from stages.calibrate.findings import Finding
from stages.errors import InputError
from stages.lib.ir.data_file import most_bytes
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.choice import SchemeChooser
from stages.lib.quantize.schemes import Scheme


def choose_schemes(
    findings: Sequence[Finding],
    specs: Sequence[WeightSpec],
    plain: SchemeChooser,
    tower_bytes: int,
    max_bytes: int | None,
) -> dict[Finding, Scheme]:
    """Return the scheme of each weight that is calibrated. The other `specs` are left to `plain`."""
    found = {finding.spec.parameters: finding for finding in findings}
    groups, menus, fixed, plain_bytes = [], [], tower_bytes, tower_bytes
    for group in _taken_together(specs):
        scheme = plain.choose(group)
        plain_bytes += _size(group, scheme)
        own = list(dict.fromkeys(found[spec.parameters] for spec in group if spec.parameters in found))
        is_whole = all(spec.parameters in found for spec in group)
        if is_whole and plain.source.packed_as(group[0]) != scheme:  # Packed rows are not rounded twice.
            groups.append(own)
            menus.append(_menu(group, own, plain))
        else:
            fixed += _size(group, scheme)
    least = fixed + smallest_size(menus)
    if max_bytes is not None and max_bytes < least:
        raise InputError(
            f"quantize.max_size is {max_bytes / 1e6:g}MB, but this model's weights take more even at 4 bits. "
            f"Give {math.ceil(least / 1e4) / 100:g}MB or more."
        )
    chosen = allocate(menus, (max_bytes or max(plain_bytes, least)) - fixed)
    return {finding: option.scheme for own, option in zip(groups, chosen, strict=True) for finding in own}


def _taken_together(specs: Sequence[WeightSpec]) -> list[list[WeightSpec]]:
    """Group the weights that share a scheme: the two of a module of experts, or uses of one parameter."""
    groups: dict[object, list[WeightSpec]] = defaultdict(list)
    for spec in specs:
        groups[spec.parameters[0].rpartition(".")[0] if spec.role == "experts" else spec.parameters].append(
            spec
        )
    return list(groups.values())


def _menu(group: Sequence[WeightSpec], findings: Sequence[Finding], plain: SchemeChooser) -> list[Option]:
    losses = [dict(finding.losses) for finding in findings]
    held = [blocks for blocks in losses[0] if plain.fits(group, blocks)]
    offered = [blocks for blocks in held if blocks.size > SMALLEST_BLOCK] or held
    options = [
        Option(blocks, _size(group, blocks), sum(each[blocks] for each in losses)) for blocks in offered
    ]
    return [*options, Option(plain.floats, _size(group, plain.floats), 0)]


def _size(group: Sequence[WeightSpec], scheme: Scheme) -> int:
    return sum(most_bytes(spec.shape, scheme) for spec in group)
