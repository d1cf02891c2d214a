"""Where a graph's weights come from: the checkpoint, and over it whatever a stage has decided."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from stages.errors import InputError
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.models.checkpoints.parameters import Parameters, read_span
from stages.lib.models.checkpoints.pieces import Joined, Packed, Piece, transposed
from stages.lib.quantize.blocks import Blocks, Parts
from stages.lib.quantize.schemes import Scheme
from stages.records import Record

OVERRIDES_DATA = "overrides.data"
"""The file in a stage's output that holds the bytes of `WeightOverrides.packed`."""


@dataclass(frozen=True)
class WeightOverrides(Record):
    """What a stage demands of an export, by the parameter names in the kernel graph's `WeightSpecs`."""

    FILE = "overrides.json"

    schemes: dict[str, Scheme] = field(default_factory=dict)
    """Export rounds these parameters to the given schemes."""
    packed: dict[str, Packed] = field(default_factory=dict)
    """The stage has rounded these parameters itself. Each is [out, in], even if the model has [in, out]."""


class WeightSource:
    """Gives the rows of any weight as dense float32, and as packed rows where that is how they are held."""

    def __init__(self, parameters: Parameters, overrides: Path | None = None) -> None:
        self.parameters, self._folder = parameters, overrides
        self._overrides = WeightOverrides.read(overrides) if overrides else WeightOverrides()
        self._piece = cache(self._assemble)
        if unknown := {*self._overrides.schemes, *self._overrides.packed} - set(parameters.names):
            raise InputError(f"A stage gives a scheme to {min(unknown)}, which the model lacks. Remove it.")

    def demanded(self, spec: WeightSpec) -> Scheme | None:
        """Return the scheme that a stage has given the weight, if any."""
        schemes, packed = self._overrides.schemes, self._overrides.packed
        demands = {
            (packed[name].blocks if name in packed else schemes.get(name), name in packed)
            for name in spec.parameters
        }
        if len(demands) > 1:
            raise InputError(
                f"{' and '.join(spec.parameters)} become one matrix, so a stage must treat them alike."
            )
        return demands.pop()[0]

    def packed_as(self, spec: WeightSpec) -> Blocks | None:
        """Return the scheme in which `read_packed` gives the weight, or None if it is only dense."""
        piece = self._piece(spec.parameters, spec.transposed)
        blocks = piece.scheme if piece.shape == spec.shape and not spec.offset else None
        return None if blocks and blocks.reordered and not len(self.column_order(spec)) else blocks

    def column_order(self, spec: WeightSpec) -> np.ndarray:
        """Return the dense column of each packed one, or none if the weight's parameters do not agree."""
        return self._piece(spec.parameters, spec.transposed).column_order(self._read_into)

    def is_packed_by_stage(self, spec: WeightSpec) -> bool:
        """Return whether a stage has rounded the weight itself, so that it differs from the checkpoint's."""
        return spec.parameters[0] in self._overrides.packed

    def read(self, spec: WeightSpec, rows: range) -> np.ndarray:
        """Return some rows of the weight's first axis in float32, in a new array."""
        values = self._piece(spec.parameters, spec.transposed).read(self._read_into, rows.start, rows.stop)
        values = _shuffled(values.reshape(len(rows), *spec.shape[1:]), spec.shuffle)
        return values + np.float32(spec.offset) if spec.offset else values

    def read_packed(self, spec: WeightSpec, rows: range) -> Parts:
        """Return some rows of the weight's first axis with the values, scales and zero points as held."""
        piece = self._piece(spec.parameters, spec.transposed)
        parts = piece.read_packed(self._read_into, rows.start, rows.stop)
        return tuple(_shuffled(part, spec.shuffle) for part in parts)

    def _assemble(self, names: tuple[str, ...], is_transposed: bool) -> Piece:
        pieces = []
        for name in names:
            own = self.parameters.piece(name)
            own = transposed(own) if is_transposed else own
            pieces.append(piece := self._overrides.packed.get(name, own))
            if piece.shape != own.shape:
                raise InputError(f"A stage packs {name} as {list(piece.shape)}. Give {list(own.shape)}.")
        return pieces[0] if len(pieces) == 1 else Joined(tuple(pieces))

    def _read_into(self, file: str, offset: int, out: np.ndarray, stride: int = 0) -> None:
        if self._folder and file == OVERRIDES_DATA:
            read_span(self._folder / file, offset, out, stride)
        else:
            self.parameters.files.read_into(file, offset, out, stride)


def _shuffled(values: np.ndarray, runs: int) -> np.ndarray:
    if runs == 1:
        return values
    interleaved = values.reshape(len(values), runs, -1, *values.shape[2:]).swapaxes(1, 2)
    return np.ascontiguousarray(interleaved).reshape(values.shape)
