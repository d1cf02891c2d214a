"""Measures how far two sets of outputs are apart."""

import numpy as np

TOLERANCE = 1e-4
"""This bounds `relative_error`. Rounding in float32 stays ten times below it, and faults far above."""


def relative_error(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each token's largest difference over its largest expected value. NaN counts as infinite."""
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(expected).max(-1), np.finfo(np.float32).tiny)
        return np.nan_to_num(np.abs(actual - expected).max(-1) / scale, nan=np.inf, posinf=np.inf)


def is_near_tie(own: np.ndarray, chosen: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Say whether, by the reference's scores, the program's choice is as good as the reference's."""
    worst_own, worst_chosen = (np.take_along_axis(scores, each, -1).min(-1) for each in (own, chosen))
    finite = np.where(np.isfinite(scores), np.abs(scores), 0)
    return worst_chosen - worst_own <= TOLERANCE * finite.max(-1)
