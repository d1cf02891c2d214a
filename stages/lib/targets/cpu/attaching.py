"""Attaches adapters to a prepared CPU program, whose graph stays as it is.

Each linear layer inside a decoder layer has a number, by which it finds its updates in a table [matrices,
adapters, parts, fields]. The fields are those of `Update` in c/adapters.c. The factors lie in a second file,
in the order in which a run reads them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stages.errors import UnsupportedError
from stages.lib.ir.factors import Factor, Factors, numbered
from stages.records import Record

UPDATES, FACTORS = "adapter_updates", "adapter_factors"
"""The names of the graph's inputs for the table and the factors."""
_UPDATES_FILE, _FACTORS_FILE = f"{UPDATES}.npy", f"{FACTORS}.data"
_BLOCK, _CHAINS, _FIELDS = 16, 4, 5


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
    matrices, placed = AdaptableMatrices.read(out).names, []
    for adapter, name, factors in numbered(adapters):
        if factors.update.matrix not in matrices:
            raise UnsupportedError(
                f"The adapter {name} changes {factors.update.parameter}, whose columns the quantised "
                "checkpoint has reordered. Build on an unquantised base, or merge it with model.adapter."
            )
        placed.append((adapter, factors))
    with (out / _FACTORS_FILE).open("wb") as data:
        np.save(out / _UPDATES_FILE, lay_out(placed, matrices, len(adapters), data), allow_pickle=False)


def lay_out(
    placed: Iterable[tuple[int, Factors]], matrices: Sequence[str], adapters: int, data: BinaryIO
) -> np.ndarray:
    """Write factors, each given with its adapter's id, and return their table."""
    parts = defaultdict(list)
    for adapter, factors in sorted(placed, key=lambda each: each[1].update.first_row):
        parts[matrices.index(factors.update.matrix), adapter - 1].append(factors)
    table = np.zeros((len(matrices), adapters, max(map(len, parts.values())), _FIELDS), np.int64)
    for place in sorted(parts):
        for row, (update, a, b) in zip(table[place], parts[place], strict=False):
            row[:] = update.first_row, update.shape[0], update.rank, a.values.itemsize, data.tell()
            data.write(_in_blocks(a._replace(steps=a.steps * np.float32(update.scale))) + _in_blocks(b))
    return table


def _in_blocks(factor: Factor) -> bytes:
    """Return the steps, and then the values as [in, 16], of each 16 outputs. Zeros fill both sizes up."""
    outputs, inputs = factor.values.shape
    steps = np.pad(factor.steps, (0, -outputs % _BLOCK)).reshape(-1, _BLOCK)
    values = np.pad(factor.values, [(0, -outputs % _BLOCK), (0, -inputs % _CHAINS)])
    values = values.reshape(len(steps), _BLOCK, -1).swapaxes(1, 2).reshape(len(steps), -1)
    return np.hstack([np.ascontiguousarray(each).view(np.uint8) for each in (steps, values)]).tobytes()


def attached_inputs(folder: Path) -> dict[str, np.ndarray]:
    """Return the inputs that give a program's graph its adapters, or none if it has none."""
    if not (folder / _UPDATES_FILE).is_file():
        return {}
    table = np.load(folder / _UPDATES_FILE, allow_pickle=False)
    return {UPDATES: table, FACTORS: np.fromfile(folder / _FACTORS_FILE, np.uint8)}
