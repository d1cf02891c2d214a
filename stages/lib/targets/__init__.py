"""Targets are the kinds of hardware that a program can be built for. docs/targets.md shows how to add one.

`hw.target` names a package in this folder, or a user's own module. Either gives a `Target` as `TARGET`.
"""

import importlib
import pkgutil
import sys
from typing import TYPE_CHECKING, Any, cast

from stages.errors import InputError
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import Part
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.protocol import Target
from stages.spelling import hint

if TYPE_CHECKING:
    from stages.lib.runtime.session import Session


def target_names() -> list[str]:
    """Return the names of the built-in targets."""
    return sorted(
        module.name for module in pkgutil.iter_modules(__path__) if module.ispkg and module.name != "shared"
    )


def find_target(name: str) -> Target[Any, Any]:
    """Return the built-in target of that name, or else the `TARGET` of the module of that name."""
    built_in = target_names()
    refusal = f"hw.target cannot be {name!r}"
    unknown = f"{refusal}. {hint(name, built_in)} A target of your own is named by its importable module."
    if not all(word.isidentifier() for word in name.split(".")):
        raise InputError(unknown)
    try:
        module = importlib.import_module(f"{__name__}.{name}.target" if name in built_in else name)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise InputError(unknown) from error
        raise InputError(f"{refusal}: importing it fails ({error}). Install what it needs.") from error
    except TypeError as error:  # Python refuses to make an instance that lacks a required method.
        raise InputError(f"{refusal}: importing it fails ({error}). See docs/targets.md.") from error
    target = vars(module).get("TARGET")
    if Target not in type(target).__mro__:
        raise InputError(f"{refusal}: its TARGET must be an instance of a Target. See docs/targets.md.")
    if lacking := [member for member in Target.__annotations__ if not hasattr(target, member)]:
        raise InputError(f"{refusal}: its TARGET lacks {', '.join(lacking)}. See docs/targets.md.")
    return cast(Target[Any, Any], target)


def open_session(part: Part, options: RunOptions) -> "Session":
    """Open a compiled part on the target that it was built for."""
    return target_of(part).open_session(part, options)


def target_of(part: Part) -> Target[Any, Any]:
    """Return the target that a compiled part was built for.

    A stored program may come from anyone, so the name in it never makes Python import a module.
    """
    name = ProgramSpec.read(part.folder).target
    if name not in target_names() and name not in sys.modules:
        raise InputError(
            f"{part.folder} was built for the target {name!r}, which is not built in. If you trust the "
            "module of that name, import it before you load the program."
        )
    return find_target(name)
