"""Says how far a program's outputs may lie from the reference's."""

import numpy as np

TOLERANCE = 1e-4
"""The least tolerance for `relative_error`. It is that of every model whose rounding noise is ordinary."""
_MARGIN = 10
"""A program's rounding is another draw of the reference's noise, so it may be some times larger."""
_LARGEST_TOLERANCE = 1e-2
"""Faults begin at about this size, so no noise excuses more."""


def tolerance_for(noise: float) -> float:
    """Return the tolerance for a model whose reference has this much rounding noise."""
    return min(max(TOLERANCE, _MARGIN * noise), _LARGEST_TOLERANCE)


def is_near_tie(own: np.ndarray, chosen: np.ndarray, scores: np.ndarray, tolerance: float) -> np.ndarray:
    """Say whether, by the reference's scores, the program's choice is as good as the reference's."""

    def worst(choice: np.ndarray) -> np.ndarray:
        rated = np.take_along_axis(scores, choice.clip(0, scores.shape[-1] - 1), -1)
        # A place that is left unfilled counts for nothing, and a candidate that does not exist as the worst.
        rated = np.where(choice < scores.shape[-1], rated, -np.inf)
        return rated.min(-1, where=choice >= 0, initial=np.finfo(scores.dtype).max)

    finite = np.where(np.isfinite(scores), np.abs(scores), 0)
    return worst(chosen) - worst(own) <= tolerance * finite.max(-1)
