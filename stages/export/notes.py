"""Says what became of the weights that the checkpoint holds quantised."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from stages.lib.ir.weight_source import WeightSource
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.precision import Precision

_PASSED = "passed through with no second rounding"


def quantised_notes(weights: Iterable[Weight], precision: Precision, source: WeightSource) -> tuple[str, ...]:
    """Return a sentence for each fate of the checkpoint's quantised weights, or none if it has none."""
    counts: Counter[tuple[str, str]] = Counter()
    schemes: dict[tuple[str, str], set[str]] = defaultdict(set)
    for weight in weights:
        is_quantised = any(source.parameters.piece(name).is_quantised for name in weight.spec.parameters)
        if is_quantised or isinstance(weight.scheme, Blocks):
            fate = _fate(weight, precision, source) if is_quantised else ("", "")
            counts[fate] += math.prod(weight.shape)
            schemes[fate].add(
                str(weight.scheme) if isinstance(weight.scheme, Blocks) else weight.scheme.dtype
            )
    dense = counts.pop(("", ""), 0)
    notes = [
        f"Of the checkpoint's quantised weights, {_share(count, counts.total())} were {what}, as "
        f"{' or '.join(sorted(schemes[what, why]))}.{why}"
        for (what, why), count in counts.most_common()
    ]
    if notes and dense:
        notes.append(f"precision={precision} rounded {dense:,} weights that the checkpoint left unquantised.")
    return tuple(notes)


def _fate(weight: Weight, precision: Precision, source: WeightSource) -> tuple[str, str]:
    """Return what was done with a quantised weight, and a sentence on why, if it is not what one hopes."""
    if not isinstance(weight.scheme, Blocks):
        return "dequantised", ""
    packed = source.packed_as(weight.spec)
    if packed == weight.scheme and not source.is_packed_by_stage(weight.spec):
        return _PASSED, ""
    if packed and packed.bits > precision.bits(weight.spec.role):
        return "rounded again", f" It takes {packed.bits} bits to hold them exactly."
    return "rounded again", " No scheme of this target holds them exactly, so a wider precision loses less."


def _share(count: int, total: int) -> str:
    return f"all {total:,}" if count == total else f"{count:,} of {total:,}"
