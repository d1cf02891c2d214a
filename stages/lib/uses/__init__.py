"""A use is what a model is built to do, such as generating text. docs/reference/extending.md adds one.

`model.use` names a package in this folder, or a user's own module. Either gives a `Use` as `USE`.
"""

from stages.errors import InputError
from stages.lib.plugins import Plugins
from stages.lib.uses.protocol import Use

DEFAULT_USE = "generate"
"""This is the use of a checkpoint that no other built-in use recognises."""

_USES = Plugins[Use](Use, __name__, "model.use", "docs/reference/extending.md")
use_names, find_use = _USES.names, _USES.find


def stored_use(name: str) -> Use:
    """Return the use that a cache or a pack names, without importing any module of a user's."""
    return _USES.find_stored(name, "This model")


def require_generation(use: str, what: str) -> None:
    """Refuse a command or a setting that only makes sense for a model which generates text."""
    if not stored_use(use).generates:
        raise InputError(
            f"{what} needs a model that generates text, and this one's use is {use!r}. "
            "Leave that out, or build a language model with model.use=generate."
        )
