"""The reference stores its outputs in files that each hold an array for every probe, and never a pickle."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

ByProbe = dict[str, np.ndarray]

ORIGINAL = "outputs.original"
"""The outputs that the checkpoint's weights give."""
ROUNDED = "outputs.rounded"
"""The outputs that the exported weights give. There are none if no weight is rounded."""


def save_arrays(folder: Path, name: str, arrays: Mapping[str, np.ndarray]) -> None:
    np.savez(folder / f"{name}.npz", allow_pickle=False, **arrays)


def load_arrays(folder: Path, name: str) -> ByProbe:
    """Return the arrays of that name by probe, or none if the reference stored no such file."""
    if not (path := folder / f"{name}.npz").exists():
        return {}
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)
