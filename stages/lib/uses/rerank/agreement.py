"""Measures how well a reranker's scores keep the original order."""

import numpy as np


def agreement(actual: np.ndarray, original: np.ndarray, queries: np.ndarray) -> dict[str, float]:
    """Return the share of queries with the same best document, and that of pairs of documents in order.

    Documents that the original scores alike may come in any order.
    """
    same_best, in_order, pairs = [], 0, 0
    for own in (np.flatnonzero(queries == query) for query in np.unique(queries)):
        found, truth = actual[own, 0], original[own, 0]
        if (is_better := truth[:, None] > truth).any():
            same_best.append(truth[found.argmax()] == truth.max())
            in_order += int((is_better & (found[:, None] > found)).sum())
            pairs += int(is_better.sum())
    return {"top1": float(np.mean(same_best)), "order": in_order / pairs} if pairs else {}
