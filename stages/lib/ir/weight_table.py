"""What an export's data file holds and where, so that its weights can be read back without its graph."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Parts
from stages.records import Record


@dataclass(frozen=True)
class StoredWeight:
    """A weight in a data file."""

    weight: Weight
    offsets: tuple[int, ...]
    """The first byte of each tensor in the layout of the weight's scheme."""

    def parts(self, data: Path) -> Parts:
        """Map the weight's tensors from the data file, as they are stored."""
        layout = self.weight.scheme.layout(self.weight.shape).values()
        return tuple(
            np.asarray(np.memmap(data, dtype, "r", offset, shape))
            for offset, (dtype, shape) in zip(self.offsets, layout, strict=True)
        )

    def read(self, data: Path, rows: range) -> np.ndarray:
        """Return the float32 values of some of `weight.rows`, as [out, in] and with any shuffle undone."""
        weight, first = self.weight, self.weight.rows.start
        parts = (part.swapaxes(-1, -2) if weight.transposed else part for part in self.parts(data))
        values = weight.scheme.decode(tuple(part[rows.start - first : rows.stop - first] for part in parts))
        if (runs := weight.spec.shuffle) == 1:
            return values
        return np.concatenate([values[:, run::runs] for run in range(runs)], axis=1)


@dataclass(frozen=True)
class WeightTable(Record):
    """Every weight of an export, in the order of its data file."""

    FILE = "weight_table.json"

    weights: tuple[StoredWeight, ...]
