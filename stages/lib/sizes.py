"""Sizes in bytes are read and written as people type them."""

import re

from stages.errors import InputError

NUMBER = r"\s*(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})\s*"


def parse_size(text: str) -> int:
    """Read a size as `du` does: G and GiB are powers of 1024, and GB is one of 1000."""
    if not (match := re.fullmatch(NUMBER + r"(?:([kmgt])(i?b?)|b?)\s*", text.lower(), re.ASCII)):
        raise InputError(f"Cannot read the size {text!r}. Write it like 50G, 500MB or 1.5TiB.")
    number, prefix, suffix = match.groups()
    return round(float(number) * (1000 if suffix == "b" else 1024) ** " kmgt".index(prefix or " "))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
