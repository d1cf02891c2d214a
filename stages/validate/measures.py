"""Measures how far two sets of outputs are apart."""

import numpy as np

TOLERANCE = 1e-4
"""This bounds `relative_error`. Rounding in float32 stays ten times below it, and faults far above."""


def relative_error(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each token's largest difference over its largest expected value. NaN counts as infinite."""
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(expected).max(-1), np.finfo(np.float32).tiny)
        return np.nan_to_num(np.abs(actual - expected).max(-1) / scale, nan=np.inf, posinf=np.inf)


def divergence(actual: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Return each token's KL divergence of the actual distribution from the original, in nats."""
    with np.errstate(all="ignore"):
        before, after = _log_softmax(original), _log_softmax(actual)
        return np.nan_to_num((np.exp(before) * (before - after)).sum(-1), nan=np.inf, posinf=np.inf).clip(0)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def is_near_tie(own: np.ndarray, chosen: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Say whether, by the reference's scores, the program's choice is as good as the reference's."""
    worst_own, worst_chosen = (np.take_along_axis(scores, each, -1).min(-1) for each in (own, chosen))
    finite = np.where(np.isfinite(scores), np.abs(scores), 0)
    return worst_chosen - worst_own <= TOLERANCE * finite.max(-1)
