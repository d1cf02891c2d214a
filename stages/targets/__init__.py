"""A target is a package, named by `hw.target`, with these modules:

options    `TARGET`, and `Hardware`: its settings under `hw`. Imports nothing heavy.
dialect    `DIALECT`: how kernels are lowered, a `stages.export.scope.Dialect`.
compiler   `compile_program(out, export, spec, options, progress)`.
session    `open_session(folder, options)`, which gives a `stages.runtime.session.Session`.
"""

import importlib
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Target:
    precisions: tuple[str, ...]
    """The first is the default."""
    static_shapes: bool
    """Whether a program runs only at its compiled shapes, and so needs slots in its graph to batch
    continuously."""


def target_module(target: str, name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{target}.{name}")
