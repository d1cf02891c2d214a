"""An adapter that requests choose is stored as LoRA factors, each placed in a matrix of the traced graph."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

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


class Factor(NamedTuple):
    """A matrix [out, in], which is stored as a float32 step for each row and then its values."""

    steps: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, matrix: np.ndarray, dtype: str) -> Self:
        """Round a matrix to floats, whose steps are 1, or to int8."""
        if np.issubdtype(dtype, np.floating):
            return cls(np.ones(len(matrix), np.float32), matrix.astype(dtype))
        steps = np.maximum(np.abs(matrix).max(1) / np.float32(127), np.finfo(np.float32).tiny)
        return cls(steps, np.rint(matrix / steps[:, None]).astype(dtype))

    def floats(self) -> np.ndarray:
        return self.steps[:, None] * self.values

    def encode(self) -> bytes:
        return self.steps.tobytes() + self.values.tobytes()


class Factors(NamedTuple):
    update: Update
    a: Factor
    b: Factor


def read_factors(folder: Path) -> Iterator[Factors]:
    index, data, offset = AdapterIndex.read(folder), np.memmap(folder / FACTORS_FILE, mode="r"), 0
    for update in index.updates:
        pair = []
        for shape in ((update.rank, update.shape[1]), (update.shape[0], update.rank)):
            steps = np.ndarray(shape[:1], np.float32, data, offset)
            pair.append(Factor(steps, values := np.ndarray(shape, index.dtype, data, offset + steps.nbytes)))
            offset += steps.nbytes + values.nbytes
        yield Factors(update, *pair)


def merging(folder: Path) -> Callable[[str, np.ndarray], None]:
    """Return a function that adds the adapter's update, if it has one, to the named parameter's values."""
    by_parameter = {factors.update.parameter: factors for factors in read_factors(folder)}

    def add_update(name: str, values: np.ndarray) -> None:
        if name in by_parameter:
            update, a, b = by_parameter[name]
            change = np.float32(update.scale) * b.floats() @ a.floats()
            values += change.T if update.is_transposed else change

    return add_update


def numbered(adapters: Mapping[str, Path]) -> Iterator[tuple[int, str, Factors]]:
    """Yield the factors of all the adapters, each with its adapter's id and name."""
    for number, name in enumerate(sorted(adapters), 1):
        yield from ((number, name, factors) for factors in read_factors(adapters[name]))
