"""Measures how far two models' outputs are apart, how far they may be, and how well a mean is known."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

TOLERANCE = 1e-4
"""The least tolerance for `relative_error`. It is that of every model whose rounding noise is ordinary."""
_MARGIN = 10
"""A program's rounding is another draw of the reference's noise, so it may be some times larger."""
_LARGEST_TOLERANCE = 1e-2
"""Faults begin at about this size, so no noise excuses more."""


def relative_error(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each token's largest difference over its largest expected value. NaN counts as infinite."""
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(expected).max(-1), np.finfo(np.float32).tiny)
        return np.nan_to_num(np.abs(actual - expected).max(-1) / scale, nan=np.inf, posinf=np.inf)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the log-probabilities along the last axis, in float64."""
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(actual: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Return each token's KL divergence of the actual logits from the original, in nats. NaN is infinite."""
    with np.errstate(all="ignore"):
        before, after = log_softmax(original), log_softmax(actual)
        return np.nan_to_num((np.exp(before) * (before - after)).sum(-1), nan=np.inf, posinf=np.inf).clip(0)


def token_losses(logits: np.ndarray, token_ids: Sequence[int]) -> np.ndarray:
    """Return the negative log-probability of each token but the first, in nats. NaN is infinite."""
    with np.errstate(all="ignore"):
        losses = [-log_softmax(row)[token] for row, token in zip(logits[:-1], token_ids[1:], strict=True)]
    return np.nan_to_num(np.array(losses), nan=np.inf, posinf=np.inf)


@dataclass(frozen=True)
class Mean:
    """The mean of a figure over tokens."""

    value: float
    error: float | None
    """The standard error. It is None for a single passage, and for a mean that is not finite."""
    tokens: int

    @classmethod
    def over(cls, passages: Sequence[np.ndarray]) -> Self:
        """Return the mean of each passage's per-token figures.

        The tokens of a passage are alike, so the error takes passages, not tokens, as independent samples.
        """
        sums = np.array([passage.sum(dtype=np.float64) for passage in passages])
        counts = np.array([len(passage) for passage in passages])
        count, tokens = len(passages), int(counts.sum())
        value = float(sums.sum() / tokens)
        if count < 2 or not math.isfinite(value):
            return cls(value, None, tokens)
        return cls(
            value, math.sqrt(np.square(sums - value * counts).sum() * count / (count - 1)) / tokens, tokens
        )


class Tolerance:
    """Bounds `relative_error` by a multiple of the reference's own rounding noise, within fixed limits.

    The noise takes several runs of transformers, so it is measured only if an error lies between the limits.
    """

    def __init__(self, measure_noise: Callable[[], float]) -> None:
        self._measure_noise = measure_noise
        self.noise: float | None = None

    @property
    def value(self) -> float:
        return min(max(TOLERANCE, _MARGIN * (self.noise or 0)), _LARGEST_TOLERANCE)

    def is_exceeded_by(self, errors: np.ndarray) -> np.ndarray:
        if self.noise is None and ((errors > TOLERANCE) & (errors <= _LARGEST_TOLERANCE)).any():
            self.noise = self._measure_noise()
        return errors > self.value


def choice_error(own: np.ndarray, chosen: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return how much worse the program's top-k is than the reference's, as a share of the largest score."""

    def worst(choice: np.ndarray) -> np.ndarray:
        rated = np.take_along_axis(scores, choice.clip(0, scores.shape[-1] - 1), -1)
        # A place that is left unfilled counts for nothing, and a candidate that does not exist as the worst.
        rated = np.where(choice < scores.shape[-1], rated, -np.inf)
        return rated.min(-1, where=choice >= 0, initial=np.finfo(scores.dtype).max)

    scale = np.abs(scores).max(-1, where=np.isfinite(scores), initial=np.finfo(np.float32).tiny)
    with np.errstate(all="ignore"):
        return np.nan_to_num((worst(chosen) - worst(own)) / scale, nan=np.inf, posinf=np.inf)
