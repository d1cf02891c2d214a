"""Runs a CPU program."""

from pathlib import Path

from stages.runtime.host import HostSession
from stages.runtime.options import RunOptions
from stages.runtime.session import Session


def open_session(folder: Path, options: RunOptions) -> Session:
    return HostSession(folder, options)
