"""Finds a model's parameters in its exports, which hold the values that its programs compute with."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.lib.ir.interface import WEIGHTS_FILE
from stages.lib.ir.weight_table import StoredWeight, WeightTable
from stages.lib.models.checkpoints.parameters import ParameterIndex
from stages.lib.quantize.schemes import FP32

_PIECE_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class Copy:
    """A stored weight that holds some or all of one parameter."""

    data: Path
    stored: StoredWeight
    first: int
    """The row of the weight's spec at which the parameter begins."""

    def pieces(self, values: np.ndarray) -> list[tuple[range, np.ndarray]]:
        """Return the stored rows a few at a time, each with the view of the parameter that they stand for."""
        weight, values = self.stored.weight, np.atleast_1d(values)
        values = values.swapaxes(-1, -2) if weight.spec.transposed else values
        held = range(max(weight.rows.start, self.first), min(weight.rows.stop, self.first + len(values)))
        step = max(1, _PIECE_ELEMENTS // math.prod(values.shape[1:]))
        pieces = (held[start : start + step] for start in range(0, len(held), step))
        return [(rows, values[rows.start - self.first : rows.stop - self.first]) for rows in pieces]

    def read(self, rows: range) -> np.ndarray:
        return self.stored.read(self.data, rows)


class ExportedParameters:
    """Reads parameters back from exports, by transformers' names. It needs no checkpoint."""

    def __init__(self, model: Path, exports: Iterable[Path]) -> None:
        index = ParameterIndex.read(model)
        self._pieces, self.names = index.parameters | index.draft_head, tuple(index.parameters)
        self.copies: dict[str, list[Copy]] = defaultdict(list)
        """The copies of each parameter. Those in float32 come first, so that a rounded one prevails."""
        tables = ((export, WeightTable.read(export).weights) for export in exports)
        every = [(export / WEIGHTS_FILE, stored) for export, weights in tables for stored in weights]
        for data, stored in sorted(every, key=lambda each: each[1].weight.scheme != FP32):
            if stored.weight.for_drafts:  # It cannot change a token.
                continue
            first = 0
            for name in stored.weight.spec.parameters:
                self.copies[name].append(Copy(data, stored, first))
                first += math.prod(self._pieces[name].shape[:1])

    def read(self, name: str) -> np.ndarray:
        """Return a parameter in float32. One that no graph uses is zero."""
        values = np.zeros(self._pieces[name].shape, np.float32)
        for copy in self.copies.get(name, ()):
            for rows, own in copy.pieces(values):
                own[...] = copy.read(rows).reshape(own.shape) - np.float32(copy.stored.weight.spec.offset)
        return values
