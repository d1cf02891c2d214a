"""A target is a package, named by `hw.target`, with these modules:

options    `TARGET`, and `Hardware`: its settings under `hw`. Imports nothing heavy.
dialect    `DIALECT`: how kernels are lowered, a `stages.lib.ir.scope.Dialect`.
compiler   `compile_program(out, export, spec, options, progress)`.
session    `open_session(folder, options)`, which gives a `stages.lib.runtime.session.Session`.
"""

import importlib
import pkgutil
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import Part
from stages.lib.runtime.options import RunOptions

if TYPE_CHECKING:
    from stages.lib.runtime.session import Session


@dataclass(frozen=True)
class Target:
    precisions: tuple[str, ...]
    """The first is the default."""
    static_shapes: bool
    """Whether a program runs only at its compiled shapes, and so needs slots in its graph to batch
    continuously."""


def target_names() -> list[str]:
    """Return the names of the built-in targets."""
    return sorted(
        module.name for module in pkgutil.iter_modules(__path__) if module.ispkg and module.name != "shared"
    )


def target_module(target: str, name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{target}.{name}")


def open_session(part: Part, options: RunOptions) -> "Session":
    """Open a compiled part on the target that it was built for."""
    session: Session = target_module(ProgramSpec.read(part.folder).target, "session").open_session(
        part, options
    )
    return session
