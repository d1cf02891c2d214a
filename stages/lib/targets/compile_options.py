from dataclasses import dataclass
from typing import Any

from stages.lib.ir.program_spec import Shapes


@dataclass(frozen=True)
class CompileOptions:
    target: str
    part: str
    """`lang` (prefill and decode in one program), `prefill`, `decode` or `vision`."""
    precision: str
    hardware: Any
    """The target's `Hardware`."""
    shapes: Shapes | None = None
    """None for the vision tower, which takes one image at a time."""
    image_sizes: tuple[tuple[int, int], ...] = ()
    """Heights and widths in pixels; empty for a text-only build."""
