"""Targets and uses are plugins. Each is found by the name of a built-in package, or of a user's module."""

import importlib
import pkgutil
import sys
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from stages.errors import InputError
from stages.spelling import hint

Plugin = TypeVar("Plugin")


@dataclass(frozen=True)
class Plugins(Generic[Plugin]):
    """Finds the plugins of one kind. A built-in `Target` is the `TARGET` of `<package>.<name>.target`."""

    base: type
    package: str
    key: str
    """The config's key that names one."""
    manual: str

    def names(self) -> list[str]:
        """Return the names of those that are built in."""
        modules = pkgutil.iter_modules(sys.modules[self.package].__path__)
        return sorted(module.name for module in modules if module.ispkg and module.name != "shared")

    def find(self, name: str) -> Plugin:
        """Return the built-in plugin of that name, or else the one in the module of that name."""
        built_in, kind = self.names(), self.base.__name__.lower()
        refusal, see = f"{self.key} cannot be {name!r}", f"See {self.manual}."
        unknown = f"{refusal}. {hint(name, built_in)} A {kind} of your own is named by its importable module."
        if not all(word.isidentifier() for word in name.split(".")):
            raise InputError(unknown)
        try:
            module = importlib.import_module(f"{self.package}.{name}.{kind}" if name in built_in else name)
        except ImportError as error:
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                raise InputError(unknown) from error
            raise InputError(f"{refusal}: importing it fails ({error}). Install what it needs.") from error
        except TypeError as error:  # Python refuses to make an instance that lacks a required method.
            raise InputError(f"{refusal}: importing it fails ({error}). {see}") from error
        plugin = vars(module).get(variable := kind.upper())
        if self.base not in type(plugin).__mro__:
            raise InputError(
                f"{refusal}: its {variable} must be an instance of a {self.base.__name__}. {see}"
            )
        if lacking := [member for member in self.base.__annotations__ if not hasattr(plugin, member)]:
            raise InputError(f"{refusal}: its {variable} lacks {', '.join(lacking)}. {see}")
        return cast(Plugin, plugin)

    def find_stored(self, name: str, stored: object) -> Plugin:
        """Return the plugin that something stored names. It may come from anyone, so it imports nothing."""
        if name not in self.names() and name not in sys.modules:
            raise InputError(
                f"{stored} was built for the {self.base.__name__.lower()} {name!r}, which is not built in. "
                "If you trust the module of that name, import it before you load the program."
            )
        return self.find(name)
