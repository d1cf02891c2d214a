"""Measures a client's JSON before it is parsed.

Parsing makes an object of 60 bytes or more from as few as 3, and holds Python's lock until it is done, so no
other thread runs meanwhile. Counting the punctuation takes neither the time nor the memory.
"""

from collections.abc import Iterable
from itertools import accumulate

from pipeline.server.errors import ApiError

MAX_VALUES = 100_000
MAX_DEPTH = 100
"""A chat template may indent what it is given, which multiplies its size by its depth."""
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def check_json(texts: Iterable[bytes | bytearray], subject: str, max_numbers: int = 0) -> None:
    """Refuse texts that have too many values between them, or nest them too deep. They need not be valid.

    Numbers are small in memory, so there may be `max_numbers` more of those.
    """
    numbers = f", or {max_numbers} token ids" if max_numbers else ""
    too_many = f"{subject} has more than {MAX_VALUES} JSON values{numbers}. Send fewer."
    objects = commas = 0
    for text in texts:
        unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        if (objects := objects + unescaped.count(b'"') // 2) > MAX_VALUES:
            raise ApiError(too_many)
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        brackets = outside_strings.translate(None, _NOT_BRACKETS)
        objects, commas = objects + len(brackets) // 2, commas + outside_strings.count(b",")
        if objects > MAX_VALUES or commas >= MAX_VALUES + max_numbers:
            raise ApiError(too_many)
        if max(accumulate(1 if each in b"[{" else -1 for each in brackets), default=0) > MAX_DEPTH:
            raise ApiError(f"{subject} is nested more than {MAX_DEPTH} deep. Flatten it.")
