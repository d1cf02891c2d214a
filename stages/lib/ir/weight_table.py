"""What an export's data files hold and where, so that its weights can be read back without its graph."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.lib.ir.interface import weights_file
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Parts
from stages.records import Record


@dataclass(frozen=True)
class StoredWeight:
    """A weight in a data file."""

    weight: Weight
    offsets: tuple[int, ...]
    """The first byte of each tensor in the weight's layout."""
    files: tuple[int, ...]
    """The number of the data file that each tensor lies in."""

    def parts(self, data: Path) -> Parts:
        """Map the weight's tensors as they are stored. `data` is the export's first data file."""
        layout = self.weight.layout.values()
        return tuple(
            np.asarray(np.memmap(data.with_name(weights_file(file)), dtype, "r", offset, shape))
            for file, offset, (dtype, shape) in zip(self.files, self.offsets, layout, strict=True)
        )

    def read(self, data: Path, rows: range) -> np.ndarray:
        """Return the float32 values of some of `weight.rows`, as [out, in] and with any shuffle undone."""
        weight, first = self.weight, self.weight.rows.start
        parts = [part.swapaxes(-1, -2) if weight.transposed else part for part in self.parts(data)]
        order = (parts.pop(),) if weight.is_reordered else ()
        own = tuple(np.atleast_1d(part)[rows.start - first : rows.stop - first] for part in parts)
        if weight.halves:
            values = np.empty((len(rows), *weight.spec.shape[1:]), np.float32)
            for half, part in zip(weight.split(values), own, strict=True):
                half[...] = part
            return values
        values = weight.scheme.decode((*own, *order))
        if weight.doubled:  # Two copies that differ give a value that no check accepts.
            return np.where(values[:, 0::2] == values[:, 1::2], values[:, 0::2], np.nan)
        if (runs := weight.spec.shuffle) == 1:
            return values
        return np.concatenate([values[:, run::runs] for run in range(runs)], axis=1)


@dataclass(frozen=True)
class WeightTable(Record):
    """Every weight of an export, in the order of its data files."""

    FILE = "weight_table.json"

    weights: tuple[StoredWeight, ...]
