"""Keeps enough of a model's predictions to measure KL divergence from them, in a few kilobytes a token."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stages.lib.probes.statistics import log_softmax

_KEPT = 1024
_ELEMENTS_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class Predictions:
    """Holds a sample of the vocabulary for each position, as arrays of [positions, sample].

    It is a priority sample (Duffield, Lund and Thorup, 2007): every likely token is in it, and unlikely ones
    are drawn by chance and weighted up. So a sum over it is an unbiased estimate of the sum over all tokens.
    """

    token_ids: np.ndarray
    log_probabilities: np.ndarray
    weights: np.ndarray
    """The probability that each token stands for: its own, or more if it was drawn by chance."""

    @classmethod
    def of(cls, logits: np.ndarray, seed: int = 0) -> Self:
        """Sample logits of [positions, vocabulary]. A small vocabulary is kept whole."""
        chance = np.random.default_rng(seed)
        with np.errstate(all="ignore"):
            pieces = [_sample(log_softmax(logits[rows]), chance) for rows in _pieces(logits)]
        return cls(*map(np.concatenate, zip(*pieces, strict=True)))

    def __getitem__(self, rows: slice) -> "Predictions":
        return Predictions(self.token_ids[rows], self.log_probabilities[rows], self.weights[rows])

    def divergence(self, logits: np.ndarray) -> np.ndarray:
        """Return the KL divergence of each position's logits from these predictions. NaN is infinite."""
        with np.errstate(all="ignore"):
            theirs = [
                np.take_along_axis(log_softmax(logits[r]), self.token_ids[r], -1) for r in _pieces(logits)
            ]
            terms = self.weights * (self.log_probabilities - np.concatenate(theirs))
            return np.nan_to_num(terms.sum(-1, where=self.weights != 0), nan=np.inf, posinf=np.inf)

    def agreement(self, logits: np.ndarray) -> np.ndarray:
        """Return whether each position's logits have the same most likely token."""
        best = np.take_along_axis(self.token_ids, self.log_probabilities.argmax(-1)[:, None], -1)
        return best[:, 0] == logits.argmax(-1)


def _pieces(logits: np.ndarray) -> list[slice]:
    step = max(1, _ELEMENTS_AT_ONCE // logits.shape[-1])
    return [slice(start, start + step) for start in range(0, len(logits), step)]


def _sample(log_probabilities: np.ndarray, chance: np.random.Generator) -> tuple[np.ndarray, ...]:
    probabilities = np.exp(log_probabilities)
    ids, threshold = np.broadcast_to(np.arange(probabilities.shape[-1]), probabilities.shape), np.zeros(1)
    if probabilities.shape[-1] > _KEPT:
        priorities = probabilities / (1 - chance.random(probabilities.shape))
        highest = np.argpartition(priorities, -_KEPT - 1)[:, -_KEPT - 1 :]
        ids, threshold = highest[:, 1:], np.take_along_axis(priorities, highest[:, :1], -1)
    weights = np.maximum(np.take_along_axis(probabilities, ids, -1), threshold)
    kept = np.take_along_axis(log_probabilities, ids, -1)
    return ids.astype(np.int32), kept.astype(np.float32), weights.astype(np.float32)
