"""Measures how well vectors agree with the original ones, for those who search with them."""

import numpy as np

from stages.lib.uses.embed.program import normalised

NEIGHBOURS = 10
_MOST_QUERIES, _QUERIES_AT_ONCE = 2048, 128


def agreement(actual: np.ndarray, original: np.ndarray) -> dict[str, float]:
    """Return the mean and the least cosine, and the share of each text's nearest neighbours that stay."""
    actual, original = normalised(actual), normalised(original)
    cosines = np.einsum("td,td->t", actual, original, dtype=np.float64).clip(-1, 1)
    figures = {"cosine": float(cosines.mean()), "least_cosine": float(cosines.min())}
    # Among few texts, ten neighbours would be most of them, and would agree by chance.
    if count := min(NEIGHBOURS, len(actual) // 4):
        queries = np.arange(0, len(actual), -(-len(actual) // _MOST_QUERIES))
        pieces = np.array_split(queries, -(-len(queries) // _QUERIES_AT_ONCE))
        kept = sum(_kept_neighbours(actual, original, piece, count) for piece in pieces)
        figures["neighbours"] = kept / (count * len(queries))
    return figures


def _kept_neighbours(actual: np.ndarray, original: np.ndarray, queries: np.ndarray, count: int) -> int:
    """Count the neighbours found that the original vectors put as near as their own, which allows ties."""
    found, truth = (vectors[queries] @ vectors.T for vectors in (actual, original))
    for similarities in (found, truth):
        similarities[np.arange(len(queries)), queries] = -np.inf
    nearest = np.argpartition(found, -count)[:, -count:]
    return int((np.take_along_axis(truth, nearest, 1) >= np.partition(truth, -count)[:, [-count]]).sum())
