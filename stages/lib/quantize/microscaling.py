"""Rounds weights as a compiler does that stores them in an OCP microscaling format."""

import numpy as np

BLOCK = 32
_E2M3_MAX, _E2M3_TOP, _E2M3_MANTISSA_BITS = 7.5, 4, 3
_FLOAT32_EXPONENT, _FLOAT32_MANTISSA_BITS = 0x7F800000, 23


def round_to_mxfp6(matrix: np.ndarray) -> np.ndarray:
    """Round a float32 matrix of [in, out], so that each 32 along `in` are E2M3 times a power of two."""
    rows, columns = matrix.shape
    blocks = np.pad(matrix, ((0, -rows % BLOCK), (0, 0))).reshape(-1, BLOCK, columns)
    binades = (blocks.view(np.int32) & _FLOAT32_EXPONENT).view(np.float32)
    scale = binades.max(1, keepdims=True) / _E2M3_TOP
    # Adding a number whose last place is one step of E2M3 makes float32 do the rounding, ties to even.
    offset = np.maximum(binades, scale, out=binades)
    offset *= 1.5 * 2 ** (_FLOAT32_MANTISSA_BITS - _E2M3_MANTISSA_BITS)
    blocks += offset
    blocks -= offset
    return blocks.clip(-_E2M3_MAX * scale, _E2M3_MAX * scale, out=blocks).reshape(-1, columns)[:rows]
