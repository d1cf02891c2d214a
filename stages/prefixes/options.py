"""Declares what the steps of the prefixes stage are told about a build."""

from dataclasses import dataclass, field

from stages.lib.runtime.options import RunOptions


@dataclass(frozen=True)
class OpeningOptions:
    ctx_len: int


@dataclass(frozen=True)
class PrefillOptions:
    card: str | None
    """The card and its driver. None means the host."""
    runner_version: str
    """The version of the kernels or the driver, as the target gives it."""
    run: RunOptions = field(default=RunOptions(), compare=False)
