"""Reads the JSON schemas that requests carry. A schema is a client's data, so it may have any shape."""

import json
from collections import deque
from typing import Any

from pipeline.server.bodies import JsonObject
from pipeline.server.errors import ApiError

MAX_ALTERNATIVES = 1000
MAX_OBJECTS, MAX_VALUES = 500, 4000
"""llguidance recurses through references and properties, and a much larger schema overflows its stack."""
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def json_rule(schema: JsonObject, *, strict: bool = True) -> str:
    """Return a grammar's expression for the values of a schema.

    A keyword that llguidance cannot enforce fails a strict one, and is passed over in any other. The
    spacing is fixed, since a model that is free to write white space may write nothing else.
    """
    _check_size(schema)
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return f"%json {json.dumps({**schema, 'x-guidance': {**spacing, 'lenient': not strict}})}"


def _check_size(schema: JsonObject) -> None:
    values: list[Any] = [schema]
    for value in values:
        if isinstance(value, dict | list) and len(values) <= MAX_VALUES:
            values += value.values() if isinstance(value, dict) else value
    if len(values) > MAX_VALUES or sum(isinstance(value, dict) for value in values) > MAX_OBJECTS:
        raise ApiError(
            f"A schema may hold {MAX_OBJECTS} objects and {MAX_VALUES} values. Give a smaller one."
        )


def member(schema: Any, *path: str) -> JsonObject:
    """Return the object that lies at a path, or an empty one."""
    for key in path:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def type_of(value: Any) -> str:
    """Return JSON Schema's name for the type of a value."""
    return _TYPES.get(type(value), "null")


def alternatives(schema: JsonObject, root: JsonObject) -> list[JsonObject]:
    """Split a schema into those that a value may follow, each with one type or one constant."""
    found, waiting = [], deque([schema])
    for _ in range(MAX_ALTERNATIVES):
        match waiting.popleft():
            case {"$ref": str(pointer), **rest}:
                waiting.append(member(root, *pointer.split("/")[1:]) | rest)
            case {"anyOf": [_, *_] as options, **rest} | {"oneOf": [_, *_] as options, **rest}:
                waiting += [rest | member(option) for option in options]
            case {"enum": [_, *_] as values}:
                found += [{"const": value, "type": type_of(value)} for value in values]
            case {"const": value}:
                found.append({"const": value, "type": type_of(value)})
            case {"type": [_, *_] as types, **rest}:
                waiting += [rest | {"type": name} for name in types]
            case simple:
                found.append(simple)
        if not waiting:
            return found
    raise ApiError("A parameter's schema refers to itself, or has too many alternatives.", param="tools")
