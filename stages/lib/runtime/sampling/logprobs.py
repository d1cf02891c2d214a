"""Works out log-probabilities from the model's own logits, before any penalty, mask or temperature."""

import math

import numpy as np

from stages.errors import StageError
from stages.lib.runtime.results import TokenLogprobs
from stages.lib.runtime.sampling.sampler import NOT_FINITE, likeliest


def token_logprobs(logits: np.ndarray, token_id: int, alternatives: int) -> TokenLogprobs:
    """Return the log-probability of a token, with those of the likeliest tokens in its place."""
    if not math.isfinite(highest := float(logits.max())):
        raise StageError(NOT_FINITE)
    normaliser = highest + math.log(np.exp(np.subtract(logits, highest, dtype=np.float32)).sum())
    top: list[int] = []
    if alternatives:
        tokens = likeliest(logits, min(alternatives, len(logits)))
        top = tokens[np.argsort(-logits[tokens], kind="stable")[:alternatives]].tolist()
    return TokenLogprobs(
        token_id,
        float(logits[token_id]) - normaliser,
        tuple((token, float(logits[token]) - normaliser) for token in top),
    )
