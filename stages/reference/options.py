from dataclasses import dataclass

from stages.lib.quantize.precision import Precision


@dataclass(frozen=True)
class ReferenceOptions:
    precision: Precision
    image_sizes: tuple[tuple[int, int], ...] = ()
    """Empty for a text-only build."""
    layerwise: bool = False
    """Hold one layer in memory at a time, and record what passes between layers."""
