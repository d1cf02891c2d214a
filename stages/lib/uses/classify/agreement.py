"""Measures how well a classifier keeps the original labels."""

import numpy as np


def agreement(actual: np.ndarray, original: np.ndarray) -> dict[str, float]:
    """Return the share of texts with the same label. A single logit says yes or no by its sign."""
    labels = [rows[:, 0] > 0 if rows.shape[1] == 1 else rows.argmax(1) for rows in (actual, original)]
    return {"top1": float(np.mean(labels[0] == labels[1]))}
