"""An estimate of the rounding that a compiler adds after export."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from stages.lib.quantize.precision import Precision

_BLOCK = 32
_E2M3_MAX, _E2M3_TOP_EXPONENT = 7.5, 2


def compiler_rounding(precision: Precision) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return what the compiler does to the rows of each MatMul's weight, or None if it leaves them alone."""
    return round_to_mxfp6 if precision == Precision.MXFP6 else None


def round_to_mxfp6(rows: np.ndarray) -> np.ndarray:
    """Round rows to the OCP microscaling format, in which 32 E2M3 values share a power of two.

    The compiler's choice of blocks is not documented, so the result is an estimate.
    """
    width = rows.shape[1]
    blocks = np.pad(rows, ((0, 0), (0, -width % _BLOCK))).reshape(-1, _BLOCK)
    _, exponent = np.frexp(np.abs(blocks).max(1, keepdims=True))
    scale = np.ldexp(np.float32(1), np.maximum(exponent - 1 - _E2M3_TOP_EXPONENT, -126))
    values = (blocks / scale).clip(-_E2M3_MAX, _E2M3_MAX).astype(ml_dtypes.float6_e2m3fn)
    return (values.astype(np.float32) * scale).reshape(len(rows), -1)[:, :width]
