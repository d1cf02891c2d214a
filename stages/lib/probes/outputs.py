"""What the reference stage stores. Each array file holds its arrays by probe, and never a pickle."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stages.lib.probes.inputs import Probe
from stages.records import Record

ByProbe = dict[str, np.ndarray]

ORIGINAL = "logits.original"
"""Logits [kept positions, vocabulary] with the checkpoint's weights."""
ROUNDED = "logits.rounded"
"""With the weights as they are exported. All the arrays below come from this pass."""
ESTIMATED = "logits.estimated"
"""With the weights as a compiler will round them further."""


def hidden_name(layer: int) -> str:
    """A layer's input, [tokens, hidden]. Stored only when the reference ran layer by layer."""
    return f"hidden.{layer}"


def route_names(layer: int, number: int) -> tuple[str, str]:
    """What a layer's n-th top-k chose, [tokens, groups, k], and its scores, [tokens, groups, candidates]."""
    return f"chosen.{layer}.{number}", f"scores.{layer}.{number}"


@dataclass(frozen=True)
class ReferenceIndex(Record):
    FILE = "reference.json"

    probes: tuple[Probe, ...]
    layerwise: bool
    has_tokenizer: bool
    loaded_by_transformers: bool
    """False where the weights were read through the load stage's index, as the export's are."""
    weight_faults: tuple[str, ...] = ()
    """A sentence for each exported weight that lies further from the checkpoint's than rounding explains."""


def save_arrays(folder: Path, name: str, arrays: Mapping[str, np.ndarray]) -> None:
    np.savez(folder / f"{name}.npz", allow_pickle=False, **arrays)


def load_arrays(folder: Path, name: str) -> ByProbe:
    """Empty if there is no such file."""
    if not (path := folder / f"{name}.npz").exists():
        return {}
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)
