"""What the reference stage is told about a build."""

from dataclasses import dataclass

from stages.lib.quantize.precision import Precision


@dataclass(frozen=True)
class ReferenceOptions:
    precision: Precision
    image_sizes: tuple[tuple[int, int], ...] = ()
    """The heights and widths of the images to probe with. A text-only build has none."""
    layerwise: bool = False
    """Whether to hold one layer in memory at a time, and record what passes between layers."""
    boundaries: tuple[int, ...] = ()
    """The positions that a probe must cross, such as the end of a sliding window."""
    is_tiny: bool = False
    """Whether the model is too small to have learnt much, so that a little text will do."""
