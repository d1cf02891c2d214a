"""Declares what a target tells `doctor` about this machine."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    """Holds the outcome of one check."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    """A warning is for what a build can do without, such as an SDK. Only a failure fails the command."""
    finding: str
    """One sentence on what was found."""
    remedy: str | None = None
    log: str | None = None
    """A tool's own words, for the bug report."""
