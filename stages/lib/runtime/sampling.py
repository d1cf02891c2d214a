"""Chooses the next token from logits."""

import math
from dataclasses import dataclass

import numpy as np

from stages.errors import InputError, StageError


@dataclass(frozen=True)
class Sampling:
    """The settings that decide how tokens are drawn."""

    temperature: float = 0.0
    """A temperature of 0 always takes the likeliest token."""
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature is {self.temperature}. Give 0 for greedy decoding, or more.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p is {self.top_p}. Give a share above 0 and at most 1.")
        if self.seed < 0:
            raise InputError(f"The seed is {self.seed}. Give 0 or more.")


class Sampler:
    """Draws for one prompt from a stream of its own, so that batching does not change its tokens."""

    def __init__(self, sampling: Sampling, prompt: int) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng([sampling.seed, prompt])

    def choose(self, logits: np.ndarray) -> int:
        """Return the next token, given the logits of the whole vocabulary."""
        best = int(logits.argmax())
        # argmax stops at a NaN, so one element tells whether any overflowed.
        if not math.isfinite(logits[best]):
            raise StageError(
                "The program's logits are not finite: its activations overflow at this precision. "
                "Build with a wider one, or keep the nodes that overflow in fp32."
            )
        if not self._sampling.temperature:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self._sampling.temperature)
        tokens = _nucleus(weights, self._sampling.top_p)
        mass = np.cumsum(weights[tokens])
        return int(tokens[mass.searchsorted(self._random.random() * mass[-1], side="right")])


def _nucleus(weights: np.ndarray, top_p: float) -> np.ndarray:
    """Return the fewest tokens that together hold `top_p` of the weight."""
    if top_p == 1:
        return np.arange(len(weights))
    total = weights.sum()
    # Tokens under this bound hold less than 1 - top_p between them, so they need no sorting.
    tokens = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
    tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
    return tokens[: np.cumsum(weights[tokens]).searchsorted(top_p * total) + 1]
