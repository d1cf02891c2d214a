"""What the reference stage stores. Each array file holds its arrays by probe, and never a pickle."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stages.lib.probes.inputs import Passage, Probe
from stages.lib.probes.predictions import Predictions
from stages.records import Record

ByProbe = dict[str, np.ndarray]

ORIGINAL = "logits.original"
"""The logits [kept positions, vocabulary] that the checkpoint's weights give."""
ROUNDED = "logits.rounded"
"""The logits that the exported weights give. All the arrays below come from this pass."""


def hidden_name(layer: int) -> str:
    """Return the name of a layer's input [tokens, hidden], which only a layerwise reference stores."""
    return f"hidden.{layer}"


def route_names(layer: int, number: int) -> tuple[str, str]:
    """Return the names of what a layer's n-th top-k chose, and of the scores that it chose from.

    Their shapes are [tokens, groups, k] and [tokens, groups, candidates]. An indexer's candidates are earlier
    tokens. It chooses -1 where it has too few, and in a short probe its k is smaller than a program's.
    """
    return f"chosen.{layer}.{number}", f"scores.{layer}.{number}"


@dataclass(frozen=True)
class ReferenceIndex(Record):
    """Says which probes the reference ran, how it ran them, and what it found in the exported weights."""

    FILE = "reference.json"
    FORMAT = 3

    probes: tuple[Probe, ...]
    layerwise: bool
    has_tokenizer: bool
    loaded_by_transformers: bool
    """This is false where the weights were read through the load stage's index, as the export's are."""
    weight_faults: tuple[str, ...] = ()
    """A sentence for each exported weight that lies further from the checkpoint's than rounding explains."""
    weights_checked: int = 0
    """The number of stored values that were compared with the checkpoint's."""
    passages: tuple[Passage, ...] = ()
    noise: float = 0.0
    """The most that transformers' own rounding changed an output, as `relative_error` measures it."""
    loss_by_kind: dict[str, float] = field(default_factory=dict)
    """The original model's mean loss on each kind of passage, in nats per token."""


def save_arrays(folder: Path, name: str, arrays: Mapping[str, np.ndarray]) -> None:
    np.savez(folder / f"{name}.npz", allow_pickle=False, **arrays)


def load_arrays(folder: Path, name: str) -> ByProbe:
    """Return the arrays of that name by probe, or none if the reference stored no such file."""
    if not (path := folder / f"{name}.npz").exists():
        return {}
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def save_predictions(folder: Path, passage: Passage, predictions: Predictions) -> None:
    """Store what the checkpoint's weights predict at each token of the passage."""
    save_arrays(folder, _predictions_name(passage), vars(predictions))


def load_predictions(folder: Path, passage: Passage) -> Predictions:
    return Predictions(**load_arrays(folder, _predictions_name(passage)))


def _predictions_name(passage: Passage) -> str:
    return f"predictions.{passage.name.replace(' ', '_')}"
