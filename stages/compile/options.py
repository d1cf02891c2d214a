from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shapes:
    batch_size: int
    prefill_seq_len: int
    ctx_len: int
    full_batch_size: int | None = None

    @property
    def slots(self) -> int:
        """The rows of state that a program keeps."""
        return self.full_batch_size or self.batch_size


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
