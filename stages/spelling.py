"""The right name nearest to a misspelt one."""

import difflib
from collections.abc import Iterable

LISTED = 12


def nearest(name: str, names: Iterable[str]) -> str | None:
    known = {_plain(each): each for each in names}
    # difflib counts two swapped letters as two mistakes, and would take `modle` for `mode`.
    swapped = [each for each in known if sorted(each) == sorted(_plain(name))]
    matches = difflib.get_close_matches(_plain(name), swapped or known, n=1)
    return known[matches[0]] if matches else None


def _plain(name: str) -> str:
    return name.lower().replace("-", "_")


def hint(name: str, names: Iterable[str]) -> str:
    """A sentence that names the likely choice, or else lists a short set of them."""
    choices = sorted(names)
    if match := nearest(name, choices):
        return f"Did you mean {match}?"
    if len(choices) <= LISTED:
        return f"Choose from {', '.join(choices)}."
    return "Run --help to see the choices."
