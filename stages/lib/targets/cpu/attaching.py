"""Attaches adapters to a prepared CPU program, whose graph stays as it is.

Each linear layer inside a decoder layer has a number, and looks its updates up in a table. A row of that has
the fields of `Update` in c/adapters.c, and the rows are sorted. The factors lie in a second file, in the
order in which a run reads them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.errors import UnsupportedError
from stages.lib.ir.factors import numbered
from stages.records import Record

UPDATES, FACTORS = "adapter_updates", "adapter_factors"
"""The names of the graph's inputs for the table and the factors, and with `.data` those of their files."""
UPDATE_FIELDS = 8
_BLOCK, _CHAINS = 16, 4


@dataclass(frozen=True)
class AdaptableMatrices(Record):
    """Names the matrices that a program's graph can add updates to, in the order of their numbers."""

    FILE = "adaptable.json"
    FORMAT = 3

    names: tuple[str, ...]


def attach(out: Path, adapters: Mapping[str, Path]) -> None:
    """Add the adapters' files to `out`, which holds a prepared program."""
    if not (out / AdaptableMatrices.FILE).is_file():
        raise UnsupportedError(
            "A stage has edited the export's graph, so it runs on the stock operators, which apply no "
            "adapters. Merge one with model.adapter instead."
        )
    numbers = {name: number for number, name in enumerate(AdaptableMatrices.read(out).names)}
    placed = {}
    for adapter, name, factors in numbered(adapters):
        if (update := factors.update).matrix not in numbers:
            raise UnsupportedError(
                f"The adapter {name} changes {update.parameter}, whose columns the quantised checkpoint has "
                "reordered. Build on an unquantised base, or merge the adapter with model.adapter."
            )
        placed[numbers[update.matrix], adapter, update.first_row] = factors
    with (out / f"{UPDATES}.data").open("wb") as table, (out / f"{FACTORS}.data").open("wb") as data:
        for place, (update, a, b) in sorted(placed.items(), key=lambda item: item[0]):
            table.write(table_row(*place, len(b), update.rank, a.itemsize, data.tell(), scale=update.scale))
            data.write(in_blocks(a) + in_blocks(b))


def table_row(*integers: int, scale: float) -> bytes:
    return np.array(integers, np.int64).tobytes() + np.float64(scale).tobytes()


def in_blocks(factor: np.ndarray) -> bytes:
    """Return a factor [out, in] as [blocks, in, 16], padded with zeros, which a product reads in order."""
    padded = np.pad(factor, [(0, -factor.shape[0] % _BLOCK), (0, -factor.shape[1] % _CHAINS)])
    return padded.reshape(-1, _BLOCK, padded.shape[1]).swapaxes(1, 2).tobytes()


def attached_inputs(folder: Path) -> dict[str, np.ndarray]:
    """Return the inputs that give a program's graph its adapters, or none if it has none."""
    if not (table := folder / f"{UPDATES}.data").is_file():
        return {}
    return {
        UPDATES: np.fromfile(table, np.int64).reshape(-1, UPDATE_FIELDS),
        FACTORS: np.fromfile(folder / f"{FACTORS}.data", np.uint8),
    }
