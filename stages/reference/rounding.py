"""Checks every stored weight, and gives transformers' parameters the values that a program computes with."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from stages.lib.ir.weight_source import WeightSource
from stages.lib.probes.exported_parameters import Copy, ExportedParameters
from stages.lib.quantize.schemes import FP32
from stages.lib.quantize.tolerance import is_within_feedback, is_within_rounding
from stages.lib.thread_pools import on_all_cores


class ShippedWeights:
    """Reads back the weights that exports hold, and compares each with the parameter that it was made from.

    A float32 weight must be equal to it. A narrower one must be within rounding, and then replaces it. So a
    fault of the writer or the quantiser is found even in an expert, or a row, that no probe reaches.
    """

    def __init__(self, model: Path, exports: Iterable[Path], source: WeightSource) -> None:
        self._source, self._copies = source, ExportedParameters(model, exports).copies
        self.faults: dict[str, str] = {}
        """A sentence for each parameter that is stored wrongly, by its name."""
        self.checked = 0
        """The number of stored values that have been compared."""
        self.are_rounded = any(c.stored.weight.scheme != FP32 for own in self._copies.values() for c in own)
        self._unchecked = set(self._copies)

    def __call__(self, name: str, values: np.ndarray) -> None:
        self._unchecked.discard(name)
        for copy in self._copies.get(name, ()):
            self._take(name, copy, values)

    def check_the_rest(self) -> None:
        """Compare the weights that transformers has not loaded with the checkpoint itself."""
        for name in sorted(self._unchecked):
            self(name, self._source.parameters.read(name))

    def _take(self, name: str, copy: Copy, values: np.ndarray) -> None:
        weight = copy.stored.weight
        packed, by_stage = self._source.packed_as(weight.spec), self._source.is_packed_by_stage(weight.spec)

        def take(piece: tuple[range, np.ndarray]) -> None:
            rows, own = piece
            shipped = copy.read(rows)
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

        on_all_cores(take, pieces := copy.pieces(values))
        self.checked += sum(own.size for _, own in pieces)
