"""Runs a CPU program."""

from stages.lib.runtime.bundle import Part
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.session import Session
from stages.lib.targets.shared.host import HostSession


def open_session(part: Part, options: RunOptions) -> Session:
    return HostSession(part.folder, options)
