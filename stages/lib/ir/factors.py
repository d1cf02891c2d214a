"""An adapter that requests choose is stored as LoRA factors, each placed in a matrix of the traced graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stages.records import Record

FACTORS_FILE = "factors.data"
MOST_RANK = 1024


@dataclass(frozen=True)
class Update:
    """Says that `scale * b @ a` is added to one parameter, which is some rows of a linear layer's matrix."""

    parameter: str
    matrix: str
    """The first of the parameters that the graph joins into that matrix."""
    matrix_rows: int
    first_row: int
    shape: tuple[int, int]
    """The parameter's outputs and inputs."""
    rank: int
    scale: float
    is_transposed: bool = False
    """Whether the model holds the parameter as [in, out]."""


@dataclass(frozen=True)
class AdapterIndex(Record):
    """Lists an adapter's updates. `FACTORS_FILE` holds the a and then the b of each, in this order."""

    FILE = "adapter.json"
    FORMAT = 3

    dtype: str
    updates: tuple[Update, ...]


class Factors(NamedTuple):
    update: Update
    a: np.ndarray
    """It is [rank, in], and `b` is [out, rank]."""
    b: np.ndarray


def read_factors(folder: Path) -> Iterator[Factors]:
    index = AdapterIndex.read(folder)
    rest: np.ndarray = np.memmap(folder / FACTORS_FILE, index.dtype, "r")
    for update in index.updates:
        (outputs, inputs), rank = update.shape, update.rank
        a, b, rest = np.split(rest, [rank * inputs, rank * (inputs + outputs)])
        yield Factors(update, a.reshape(rank, inputs), b.reshape(outputs, rank))


def numbered(adapters: Mapping[str, Path]) -> Iterator[tuple[int, str, Factors]]:
    """Yield the factors of all the adapters, each with its adapter's id and name."""
    for number, name in enumerate(sorted(adapters), 1):
        yield from ((number, name, factors) for factors in read_factors(adapters[name]))
