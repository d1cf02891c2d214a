"""Declares what the validate stage is told about a build."""

from dataclasses import dataclass, field

from stages.lib.runtime.options import RunOptions
from stages.lib.targets.protocol import NarrowFloats


@dataclass(frozen=True)
class ValidateOptions:
    target: str
    max_kl: float
    is_users_budget: bool = False
    """Whether the user set `max_kl`, so that a cost past it fails the build. Past the default, it warns."""
    boundaries: tuple[tuple[str, int], ...] = ()
    """The description and the position of each window and boundary within the context."""
    may_run_whole: bool = False
    """Whether a model that cannot be cut into layers may be run whole instead."""
    card: str | None = None
    """The card and driver that run the programs. None means the host."""
    kernels: str = ""
    """The kernels that the host runs. A verdict on some says nothing of others."""
    narrow_floats: NarrowFloats | None = None
    overflow_cause: str | None = None
    """Sentences on what the program keeps in a narrow type, for when it gives NaN or infinity."""
    random_weights: bool = False
    """Whether the user accepts a model that predicts text no better than chance."""
    run: RunOptions = field(default=RunOptions(), compare=False)
