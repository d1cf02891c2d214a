"""Figures and durations are written as people read and type them."""

import math
import re

from stages.errors import InputError
from stages.lib.sizes import NUMBER

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def figure(value: float) -> str:
    """Give three significant digits, or all the whole ones."""
    digits = 2 - math.floor(math.log10(value)) if value > 0 else 0
    return f"{value:,.{max(digits, 0)}f}"


def format_age(seconds: float) -> str:
    for unit, name in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= unit:
            return f"{seconds // unit:.0f} {name} ago"
    return "just now"


def parse_duration(text: str) -> float:
    names = r"(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?)\s*"
    if not (match := re.fullmatch(NUMBER + names, text.lower(), re.ASCII)):
        raise InputError(f"Cannot read the age {text!r}. Write it like 30d, 12h or 2w.")
    return float(match[1]) * _SECONDS[match[2][0]]


def parse_seconds(text: str) -> float:
    """Read a short time. A bare number is in seconds."""
    names = r"(?:(ms|msecs?|milliseconds?)|(min(?:ute)?s?)|s|sec(?:ond)?s?)?\s*"
    if not (match := re.fullmatch(NUMBER + names, text.lower(), re.ASCII)):
        raise InputError(f"Cannot read the time {text!r}. Write it like 300ms or 1.5s.")
    return float(match[1]) / 1000 if match[2] else float(match[1]) * (60 if match[3] else 1)


def format_milliseconds(seconds: float) -> str:
    return f"{figure(1000 * seconds)} ms"
