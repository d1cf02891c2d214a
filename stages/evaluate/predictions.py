"""The original weights' predictions are stored as the inputs of the output matrix, and expanded when read.

That is exact, and takes the hidden size for each token where logits would take the vocabulary.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.lib.models.checkpoints.parameters import Parameters
from stages.records import Record

STATES_FILE = "states.bin"
"""It has a row for each scored token, in the order of the windows."""
STATE_TYPE = np.dtype("<f4")


@dataclass(frozen=True)
class Head(Record):
    """Says how a model turns its last hidden state into logits."""

    FILE = "head.json"
    FORMAT = 2

    weight: str
    bias: str | None
    """These two are the names of parameters."""
    scale: float
    cap: float | None
    """The bound that logits approach along a tanh, if the model has one."""

    def finish(self, products: np.ndarray) -> np.ndarray:
        """Return the logits for what the output matrix gave."""
        logits = products * np.float32(self.scale)
        return logits if self.cap is None else np.tanh(logits / np.float32(self.cap)) * np.float32(self.cap)


class OriginalPredictions:
    """Gives the logits that transformers gave with the original weights."""

    def __init__(self, folder: Path, parameters: Parameters) -> None:
        self._head = Head.read(folder)
        self._weight = parameters.read(self._head.weight)
        self._bias = parameters.read(self._head.bias) if self._head.bias else np.float32(0)
        self._states = np.memmap(folder / STATES_FILE, STATE_TYPE, "r").reshape(-1, self._weight.shape[1])

    def logits(self, start: int, stop: int) -> np.ndarray:
        """Return the logits that predict the scored tokens `start:stop`, as [tokens, vocabulary]."""
        return self._head.finish(np.asarray(self._states[start:stop]) @ self._weight.T + self._bias)
