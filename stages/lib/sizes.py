"""Sizes in bytes are read and written as people type them."""

import re

from stages.errors import InputError

NUMBER = r"\s*(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*"
_UNITS = {"GB": 10**9, "MB": 10**6, "kB": 10**3}


def parse_size(text: str) -> int:
    """Read a size as `du` does: G and GiB are powers of 1024, and GB is one of 1000."""
    if not (match := re.fullmatch(NUMBER + r"(?:([kmgt])(i?b?)|b?)\s*", text.lower(), re.ASCII)):
        raise InputError(f"Cannot read the size {text!r}. Write it like 50G, 500MB or 1.5TiB.")
    number, prefix, suffix = match.groups()
    return round(float(number) * (1000 if suffix == "b" else 1024) ** " kmgt".index(prefix or " "))


def size_unit(largest: float) -> tuple[str, int]:
    """Return the unit for sizes up to this one, and its bytes. All output is in powers of 1000."""
    return next(((name, size) for name, size in _UNITS.items() if largest >= size), ("B", 1))


def format_size(size: float, beside: float = 0) -> str:
    """`beside` is the largest of the sizes that are shown with this one, so that all get one unit."""
    unit, scale = size_unit(max(size, beside))
    digits = 0 if scale == 1 else 2 if unit == "GB" else 1
    least = 10**-digits
    return f"<{least} {unit}" if 0 < size < least * scale / 2 else f"{size / scale:.{digits}f} {unit}"


def format_sizes(*sizes: float) -> list[str]:
    """Give sizes that are to be compared in one unit."""
    return [format_size(size, max(sizes)) for size in sizes]
