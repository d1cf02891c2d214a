"""A key is the hash of a recipe, which is everything that can change what a stage writes."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

FORMAT = 2
"""The format in which keys, manifests and lock files last changed. It is part of every hash."""
HASH_LENGTH = 16

Recipe = dict[str, Any]


def plain(value: Any) -> Any:
    """Return the JSON form of options, which is the same for equal values however they were spelt."""
    if value is None or type(value) in (str, int, bool):
        return value
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value) if f.compare}
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: plain(value[name]) for name in sorted(value)}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, str | int):  # A member of an enum is stored as its value.
        return json.loads(json.dumps(value))
    raise TypeError(f"{value!r} cannot be part of a key, which takes only what JSON can hold")


def hash_of(value: Any, format: int = FORMAT) -> str:
    """Return the first hex digits of the SHA-256 of the value's canonical JSON."""
    text = json.dumps([format, plain(value)], separators=(",", ":"), sort_keys=True, allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:HASH_LENGTH]
