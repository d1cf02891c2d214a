"""The schemes among which calibration chooses."""

from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.precision import QUANTISED_ROLES

SMALLEST_BLOCK = 16
"""The kernels are slow on these, so they are for rows that no larger block divides."""
_SIZES = (SMALLEST_BLOCK, 32, 64, 128)


def block_sizes(width: int) -> list[int]:
    """Return the sizes of the blocks that divide a row."""
    return [size for size in _SIZES if width % size == 0]


def candidates(width: int) -> list[Blocks]:
    """Return the schemes for rows of this width.

    Scales are float16, since error feedback makes up for their rounding. Zero points are left out, because
    a signed scale gains nearly as much and costs no bytes.
    """
    return [Blocks(bits, size, scale_type="float16") for size in block_sizes(width) for bits in (4, 8)]


def can_be_quantised(spec: WeightSpec) -> bool:
    return spec.role in QUANTISED_ROLES and bool(candidates(spec.shape[-1]))
