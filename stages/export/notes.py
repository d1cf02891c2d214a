"""Says what became of the weights that the checkpoint holds quantised."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.choice import SchemeChooser
from stages.lib.quantize.precision import QUANTISED_ROLES


def quantised_notes(weights: Iterable[Weight], chooser: SchemeChooser) -> tuple[str, ...]:
    """Return a sentence for each fate of the checkpoint's quantised weights, or none if it has none."""
    counts: Counter[tuple[str, str]] = Counter()
    schemes: dict[tuple[str, str], set[str]] = defaultdict(set)
    for weight in weights:
        is_quantised = any(
            piece.is_quantised for piece in map(chooser.source.parameters.piece, weight.spec.parameters)
        )
        if is_quantised or isinstance(weight.scheme, Blocks):
            fate = _fate(weight, chooser) if is_quantised else ("", "")
            counts[fate] += math.prod(weight.shape)
            schemes[fate].add(
                str(weight.scheme) if isinstance(weight.scheme, Blocks) else weight.scheme.dtype
            )
    dense = counts.pop(("", ""), 0)
    notes = [
        f"Of the checkpoint's quantised weights, {_share(count, counts.total())} were {what}, as "
        f"{' or '.join(sorted(schemes[what, advice]))}.{advice}"
        for (what, advice), count in counts.most_common()
    ]
    if notes and dense:
        notes.append(f"Another {dense:,} weights are dense in the checkpoint, and were rounded once.")
    return tuple(notes)


def _fate(weight: Weight, chooser: SchemeChooser) -> tuple[str, str]:
    """Return what was done with a quantised weight, and any advice on how to keep more of it."""
    spec, packed = weight.spec, chooser.source.packed_as(weight.spec)
    if packed == weight.scheme and not chooser.source.is_packed_by_stage(spec):
        return "passed through with no second rounding", ""
    advice = ""
    if packed and spec.role in QUANTISED_ROLES and chooser.fits([spec], packed):
        is_allowed = chooser.precision.quantises and packed.bits <= chooser.precision.bits(spec.role)
        advice = "" if is_allowed else f" precision=int{packed.bits} would pass them through."
    if isinstance(weight.scheme, Blocks):
        return "rounded again", advice or " A wider precision loses less of them."
    return "dequantised", advice


def _share(count: int, total: int) -> str:
    return f"all {total:,}" if count == total else f"{count:,} of {total:,}"
