"""Errors whose message is meant for the user: what is wrong, where, and what to do."""

from typing import Any

LESS_MEMORY = "A smaller ctx_len, prefill_seq_len or batch needs less, and `plan` shows how much."
"""The remedy for running out of memory."""


def install_extra(name: str) -> str:
    """Return the remedy for a missing extra. It asks no index for our name, which may be another's."""
    return (
        f"Install the {name} extra: pip install '.[{name}]' in a clone, or else "
        f"pip install 'qpc-pipeline[{name}] @ URL' with the URL of the wheel or the git repository."
    )


class BuildError(Exception):
    """Base of every error that is shown without a traceback."""


class InputError(BuildError):
    """Bad configuration or input."""


class UnsupportedError(InputError):
    """A model, format or combination that is refused by name."""


class StageError(BuildError):
    """A stage failed on input that looked right."""


class ValidationError(StageError):
    """A program disagrees with the reference, or costs more accuracy than its budget."""

    def __init__(self, message: str, report: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = report
