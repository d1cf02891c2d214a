"""The right name nearest to a misspelt one."""

import difflib
from collections.abc import Iterable

LISTED = 12


def nearest(name: str, names: Iterable[str]) -> str | None:
    by_lower_case = {known.lower(): known for known in names}
    matches = difflib.get_close_matches(name.lower().replace("-", "_"), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def hint(name: str, names: Iterable[str]) -> str:
    """A sentence that names the likely choice, or else lists a short set of them."""
    choices = sorted(names)
    if match := nearest(name, choices):
        return f"Did you mean {match}?"
    if len(choices) <= LISTED:
        return f"Choose from {', '.join(choices)}."
    return "Run --help to see the choices."
