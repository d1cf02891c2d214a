"""How far stored weights may lie from the original ones.

The bounds come from the original values alone, so a wrong scale or zero point cannot excuse itself.
"""

import ml_dtypes
import numpy as np

from stages.lib.quantize.blocks import SMALLEST_SCALE, Blocks
from stages.lib.quantize.schemes import Floats, Scheme

_SLACK = 1.001
"""This allows for the float32 arithmetic of the quantiser and of the check."""


def is_within_rounding(scheme: Scheme, stored: np.ndarray, original: np.ndarray) -> bool:
    """Return whether decoded rows are as close to the original rows as rounding to nearest must leave them.

    Original values that are not finite have no nearest value, so they are not judged.
    """
    with np.errstate(all="ignore"):
        if isinstance(scheme, Floats):
            return _floats_agree(scheme, stored, original)
        return _blocks_agree(scheme, stored.reshape(-1, scheme.size), original.reshape(-1, scheme.size))


def is_within_feedback(scheme: Blocks, stored: np.ndarray, original: np.ndarray) -> bool:
    """Return whether decoded rows are as close to the original rows as calibration must leave them."""
    return not strayed_rows(scheme, stored, original).any()


def strayed_rows(scheme: Blocks, stored: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Return, for each row, whether its error is more than that of one whole step in each weight.

    Error feedback moves a weight to make up for others in its row, so the row is judged as a whole. Rounding
    to nearest leaves 0.29 of a step. A row that is lost or misplaced is typically 3 steps off at 4 bits.
    """
    with np.errstate(all="ignore"):
        span = np.abs(original).reshape(*original.shape[:-1], -1, scheme.size).max(-1)
        step = np.maximum(span / (scheme.middle - 1), np.finfo(scheme.scale_type).smallest_subnormal)
        allowed, error = np.square(step).sum(-1) * scheme.size, stored - original
        return np.isfinite(allowed) & ~(np.einsum("...i,...i->...", error, error) <= allowed)


def _floats_agree(scheme: Floats, stored: np.ndarray, original: np.ndarray) -> bool:
    """Each value may be off by half a unit in its last place."""
    limits = ml_dtypes.finfo(scheme.dtype)
    half_unit, largest = float(limits.eps) / 2, float(limits.max)
    # This first test clears nearly every value, and leaves those at the ends of the type's range.
    error = stored - original
    error /= original
    suspect = ~(np.abs(error, out=error) <= half_unit)
    nearest = original[suspect].clip(-largest, largest)
    allowed = np.maximum(np.abs(nearest), float(limits.smallest_normal)) * half_unit
    return bool(((np.abs(stored[suspect] - nearest) <= allowed) | np.isnan(nearest)).all())


def _blocks_agree(scheme: Blocks, stored: np.ndarray, original: np.ndarray) -> bool:
    """A block's squared error may be that of half a step in each weight, or more where one must be clipped.

    The block is judged as a whole, because a scale that is fitted to it moves single weights further.
    """
    if scheme.zero_points:
        span = np.maximum(original.max(1), 0) - np.minimum(original.min(1), 0)
        top = count = 2 * scheme.middle - 1
    else:
        # Magnitudes are ordered as their bits are, and NumPy finds the largest integer much faster.
        span = np.abs(original).view(np.int32).max(1).view(np.float32)
        top, count = scheme.middle - 1, 8 if scheme.bits == 4 else 127
    step = np.maximum(span / count, SMALLEST_SCALE)[:, None]
    error = stored - original
    error /= step
    squared = np.einsum("bi,bi->b", error, error)
    suspect = ~(squared <= scheme.size / 4) & np.isfinite(span)
    allowed = np.square(np.maximum(np.abs(original[suspect]) / step[suspect] - top, 0.5)).sum(1)
    return bool((squared[suspect] <= allowed * _SLACK).all())
