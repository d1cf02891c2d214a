"""Targets are the kinds of hardware that a program can be built for. docs/reference/targets.md adds one.

`hw.target` names a package in this folder, or a user's own module. Either gives a `Target` as `TARGET`.
"""

from typing import TYPE_CHECKING, Any

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.plugins import Plugins
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.protocol import Target

if TYPE_CHECKING:
    from stages.lib.runtime.session import Session

_TARGETS = Plugins[Target[Any, Any]](Target, __name__, "hw.target", "docs/reference/targets.md")
target_names, find_target = _TARGETS.names, _TARGETS.find


def open_session(part: PartFiles, options: RunOptions) -> "Session":
    """Open a compiled part on the target that it was built for."""
    return target_of(part).open_session(part, options)


def target_of(part: PartFiles) -> Target[Any, Any]:
    """Return the target that a compiled part was built for."""
    return _TARGETS.find_stored(ProgramSpec.read(part.folder).target, part.folder)
