"""Names what the reference stores beside the logits. Inner arrays come from the exported weights."""

from dataclasses import dataclass, field
from pathlib import Path

from stages.lib.probes.arrays import load_arrays, save_arrays
from stages.lib.probes.inputs import Passage, Probe
from stages.lib.uses.generate.predictions import Predictions
from stages.records import Record

HEAD_LOGITS = "head_logits"
"""A draft head's logits [tokens, vocabulary], from the second token of one probe on."""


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
    """Says which probes the reference ran, and how it ran them."""

    FILE = "reference.json"
    FORMAT = 3

    probes: tuple[Probe, ...]
    layerwise: bool
    has_tokenizer: bool
    passages: tuple[Passage, ...] = ()
    loss_by_kind: dict[str, float] = field(default_factory=dict)
    """The original model's mean loss on each kind of passage, in nats per token."""


def save_predictions(folder: Path, passage: Passage, predictions: Predictions) -> None:
    """Store what the checkpoint's weights predict at each token of the passage."""
    save_arrays(folder, _predictions_name(passage), vars(predictions))


def load_predictions(folder: Path, passage: Passage) -> Predictions:
    return Predictions(**load_arrays(folder, _predictions_name(passage)))


def _predictions_name(passage: Passage) -> str:
    return f"predictions.{passage.name.replace(' ', '_')}"
