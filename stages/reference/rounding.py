"""Checks every stored weight, and gives transformers' parameters the values that a program computes with."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stages.lib.cores import usable_cores
from stages.lib.ir.interface import WEIGHTS_FILE
from stages.lib.ir.weight_source import WeightSource
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weight_table import StoredWeight, WeightTable
from stages.lib.quantize.schemes import FP32
from stages.lib.quantize.tolerance import is_within_feedback, is_within_rounding

_PIECE_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class _Copy:
    """A stored weight that holds some or all of one parameter."""

    data: Path
    stored: StoredWeight
    first: int
    """The row of the weight's spec at which the parameter begins."""


class ShippedWeights:
    """Reads back the weights that exports hold, and compares each with the parameter that it was made from.

    A float32 weight must be equal to it. A narrower one must be within rounding, and then replaces it. So a
    fault of the writer or the quantiser is found even in an expert, or a row, that no probe reaches.
    """

    def __init__(self, exports: Iterable[Path], source: WeightSource) -> None:
        self._source = source
        self._copies: dict[str, list[_Copy]] = defaultdict(list)
        self.faults: dict[str, str] = {}
        """A sentence for each parameter that is stored wrongly, by its name."""
        self.checked = 0
        """The number of stored values that have been compared."""
        for export in exports:
            for stored in WeightTable.read(export).weights:
                if stored.weight.for_drafts:  # It cannot change a token.
                    continue
                first = 0
                for name in stored.weight.spec.parameters:
                    self._copies[name].append(_Copy(export / WEIGHTS_FILE, stored, first))
                    first += math.prod(source.parameters.piece(name).shape[:1])
        self.are_rounded = any(c.stored.weight.scheme != FP32 for own in self._copies.values() for c in own)
        self._unchecked = set(self._copies)

    def __call__(self, name: str, values: np.ndarray) -> None:
        self._unchecked.discard(name)
        # Copies in float32 come first, while the values are still the checkpoint's.
        for copy in sorted(self._copies.get(name, ()), key=lambda copy: copy.stored.weight.scheme != FP32):
            self._take(name, copy, np.atleast_1d(values))

    def check_the_rest(self) -> None:
        """Compare the weights that transformers has not loaded with the checkpoint itself."""
        for name in sorted(self._unchecked):
            self(name, self._source.parameters.read(name))

    def _take(self, name: str, copy: _Copy, values: np.ndarray) -> None:
        weight = copy.stored.weight
        values = _as_out_by_in(values, weight.spec)
        packed, by_stage = self._source.packed_as(weight.spec), self._source.is_packed_by_stage(weight.spec)

        def take(rows: range) -> None:
            shipped = copy.stored.read(copy.data, rows)
            own = values[rows.start - copy.first : rows.stop - copy.first]
            if weight.scheme == FP32:
                exact = own.astype(np.float32).reshape(shipped.shape)
                exact += np.float32(weight.spec.offset)
                if not (np.array_equal(shipped, exact) or np.array_equal(shipped, exact, equal_nan=True)):
                    self.faults[name] = f"The stored {name} differs from the checkpoint's"
                return
            if packed and packed == weight.scheme:
                given = self._source.read(replace(weight.spec, shuffle=1), rows) if by_stage else own
                if not np.array_equal(shipped, given.reshape(shipped.shape)):
                    self.faults[name] = f"The stored {name} is not the packed weight that it was given"
                elif by_stage and not is_within_feedback(packed, shipped, own.reshape(shipped.shape)):
                    self.faults[name] = (
                        f"The stored {name} is further from the checkpoint's than calibration may take it"
                    )
            elif not is_within_rounding(weight.scheme, shipped, own.reshape(shipped.shape)):
                self.faults[name] = f"The stored {name} differs from the checkpoint's by more than rounding"
            own[...] = shipped.reshape(own.shape)

        held = range(max(weight.rows.start, copy.first), min(weight.rows.stop, copy.first + len(values)))
        _in_pieces(take, held, values)
        self.checked += len(held) * math.prod(values.shape[1:])


def _as_out_by_in(values: np.ndarray, spec: WeightSpec) -> np.ndarray:
    return values.swapaxes(-1, -2) if spec.transposed else values


def _in_pieces(work: Callable[[range], None], rows: range, values: np.ndarray) -> None:
    """Do the work on all cores, on so few rows at a time that its temporary arrays stay small."""
    step = max(1, _PIECE_ELEMENTS // math.prod(values.shape[1:]))
    pieces = [rows[start : start + step] for start in range(0, len(rows), step)]
    with ThreadPoolExecutor(usable_cores()) as pool:
        list((pool.map if len(pieces) > 1 else map)(work, pieces))
