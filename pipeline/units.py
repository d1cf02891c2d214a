"""Sizes and durations are written as people read and type them."""

import re

from stages.errors import InputError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NUMBER = r"\s*(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*"


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_age(seconds: float) -> str:
    for unit, name in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= unit:
            return f"{seconds // unit:.0f} {name} ago"
    return "just now"


def parse_size(text: str) -> int:
    """Read a size as `du` does: G and GiB are powers of 1024, and GB is one of 1000."""
    if not (match := re.fullmatch(_NUMBER + r"(?:([kmgt])(i?b?)|b?)\s*", text.lower(), re.ASCII)):
        raise InputError(f"Cannot read the size {text!r}. Write it like 50G, 500MB or 1.5TiB.")
    number, prefix, suffix = match.groups()
    return round(float(number) * (1000 if suffix == "b" else 1024) ** " kmgt".index(prefix or " "))


def parse_duration(text: str) -> float:
    names = r"(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?)\s*"
    if not (match := re.fullmatch(_NUMBER + names, text.lower(), re.ASCII)):
        raise InputError(f"Cannot read the age {text!r}. Write it like 30d, 12h or 2w.")
    return float(match[1]) * _SECONDS[match[2][0]]
