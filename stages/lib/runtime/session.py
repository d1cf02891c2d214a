"""The one interface behind which a program runs, on ONNX Runtime or on a card."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

Tensors = Mapping[str, np.ndarray]


class Session(Protocol):
    runner: str
    """What runs the program, as a phrase for the user."""

    def run(self, feeds: Tensors, *, give_state: bool = False) -> dict[str, np.ndarray]:
        """Run once, and return the outputs that are not retained.

        A retained input keeps its value from the last run unless `feeds` has it. With `give_state`,
        the layers' states are returned too, under their input names, ready to be fed to another session.
        A program with `full_batch_size` is fed `batch_index`, whatever its target.
        """

    def close(self) -> None: ...
