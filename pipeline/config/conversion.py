"""Plain values are checked against dataclasses, with errors that name the key and the remedy.

This reads what people type, so it is lenient. `stages.records.decode` reads stored data, exactly and fast.
"""

import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from stages.errors import InputError
from stages.spelling import hint, nearest

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True}
_BOOLEANS |= {"false": False, "no": False, "off": False, "0": False}
_hints = cache(get_type_hints)


def leaves(schema: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every dotted key of a schema, with its type."""
    for name, kind in _hints(schema).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from leaves(kind, f"{prefix}{name}.")
        else:
            yield prefix + name, kind


@dataclasses.dataclass(frozen=True)
class Converter:
    keys: Collection[str] = ()
    """Further right keys to suggest, from elsewhere in the config."""
    texts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Values as they were typed, since a version such as 1.20 parses as the number 1.2."""

    def convert(self, kind: Any, value: Any, key: str = "") -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if kind is Any:
            return value
        if origin in (UnionType, Union):
            return self._union(arguments, value, key)
        if origin is Literal:
            if value is False and "off" in arguments:  # YAML reads a bare `off` as false.
                return "off"
            if str(value).strip().lower() not in arguments:
                raise InputError(f"{key} cannot be {value!r}. {hint(str(value), arguments)}")
            return str(value).strip().lower()
        if origin in (list, tuple):
            return origin(self._items(arguments, value, key, fixed=origin is tuple and ... not in arguments))
        if origin is dict:
            items = _mapping(value, key).items()
            return {name: self.convert(arguments[1], item, f"{key}.{name}") for name, item in items}
        if dataclasses.is_dataclass(kind):
            return self._record(kind, _mapping({} if value is None else value, key), key)
        if kind is str:
            return self._text(value, key)
        return _SCALARS[kind](value, key)

    def _union(self, kinds: tuple[Any, ...], value: Any, key: str) -> Any:
        if NoneType in kinds and (value is None or value in ("", "None", "none")):
            return None
        sections = (kind for kind in kinds if get_origin(kind) is dict or dataclasses.is_dataclass(kind))
        mappings = list(sections) if isinstance(value, dict) else []
        words = [kind for kind in kinds if get_origin(kind) is Literal and str(value).strip().isalpha()]
        return self.convert((mappings or words or kinds)[0], value, key)

    def _items(self, kinds: tuple[Any, ...], value: Any, key: str, *, fixed: bool) -> list[Any]:
        items = value if isinstance(value, list) else [] if value is None else [value]
        if fixed and len(items) != len(kinds):
            example = "[[354,536]]"
            raise InputError(f"{key} has {value!r} where a pair belongs. Write it like {key}={example}.")
        return [self.convert(kinds[at if fixed else 0], item, key) for at, item in enumerate(items)]

    def _record(self, kind: Any, values: dict[str, Any], key: str) -> Any:
        prefix = f"{key}." if key else ""
        kinds = _hints(kind)
        for name in values.keys() - kinds.keys():
            raise InputError(self._unknown(prefix + str(name), values[name], [prefix + k for k in kinds]))
        for field in dataclasses.fields(kind):
            if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
                raise InputError(f"{prefix}{field.name} has no value. Give it one.")
        return kind(**{name: self.convert(kinds[name], item, prefix + name) for name, item in values.items()})

    def _unknown(self, key: str, value: Any, siblings: list[str]) -> str:
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            key = f"{key}.{name}"
        known = sorted({*self.keys, *siblings}, key=len)
        misplaced = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
        match = next(iter(misplaced), None) or nearest(key, known)
        remedy = f"Did you mean {match}?" if match else f"The keys there are {', '.join(siblings)}."
        return f"Unknown key {key}. {remedy}"

    def _text(self, value: Any, key: str) -> str:
        if isinstance(value, str):
            return value
        if key in self.texts and not isinstance(value, list | dict):
            return self.texts[key]
        raise InputError(f"{key} must be text, but reads as {value!r}. Put it in quotes.")


def _mapping(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{key} is a section of keys, not a value like {value!r}. Set {key}.KEY instead.")
    return value


def _boolean(value: Any, key: str) -> bool:
    if (text := str(value).strip().lower()) not in _BOOLEANS:
        raise InputError(f"{key} must be true or false, not {value!r}.")
    return _BOOLEANS[text]


def _integer(value: Any, key: str) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,30}\s*", value):
        return int(value)
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise InputError(f"{key} must be a whole number, in digits, not {value!r}.")


def _number(value: Any, key: str) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{key} must be a number such as 0.5, not {value!r}.")


_SCALARS = {bool: _boolean, int: _integer, float: _number}
