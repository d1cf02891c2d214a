"""Declares what the validate stage is told about a build."""

from dataclasses import dataclass, field

from stages.lib.runtime.options import RunOptions
from stages.lib.targets.protocol import NarrowFloats


@dataclass(frozen=True)
class ValidateOptions:
    target: str
    max_kl: float
    card: str | None = None
    """The card and driver that run the programs. None means the host."""
    narrow_floats: NarrowFloats | None = None
    run: RunOptions = field(default=RunOptions(), compare=False)
