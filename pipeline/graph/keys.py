"""A key is the hash of a recipe: everything that can change what a stage writes."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

FORMAT = 1
KEY_LENGTH = 16

Recipe = dict[str, Any]


def plain(value: Any) -> Any:
    """The JSON form of options, the same for equal values however they were spelt."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value) if f.compare}
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: plain(value[name]) for name in sorted(value)}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{value!r} cannot be part of a key, which takes only what JSON can hold")


def key_of(recipe: Recipe) -> str:
    text = json.dumps([FORMAT, plain(recipe)], separators=(",", ":"), sort_keys=True, allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:KEY_LENGTH]
