"""Reads the JSON schemas that requests carry. A schema is a client's data, so it may have any shape."""

import json
from collections import deque
from collections.abc import Iterable
from typing import Any

from pipeline.server.bodies import JsonObject
from pipeline.server.errors import ApiError

MAX_ALTERNATIVES = 1000
MAX_OBJECTS, MAX_VALUES = 500, 4000
"""llguidance recurses through references and properties, and a much larger schema overflows its stack."""
MAX_PATTERNS = 64
"""llguidance intersects a schema's patterns, in a time that grows with their number to a high power."""
MAX_VALUES_IN_ALL = 20_000
MAX_GRAMMAR = 2_000_000
"""The characters in the grammars of a request's answers. Each takes up to 100 bytes once it is compiled."""
_MAX_POINTER_STEPS = 100
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def json_rule(schema: JsonObject, *, strict: bool = True) -> str:
    """Return a grammar's expression for the values of a schema.

    A keyword that llguidance cannot enforce fails a strict one, and is passed over in any other. The
    spacing is fixed, since a model that is free to write white space may write nothing else.
    """
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return f"%json {json.dumps({**schema, 'x-guidance': {**spacing, 'lenient': not strict}})}"


def check_schemas(schemas: Iterable[JsonObject]) -> None:
    """Refuse the schemas of one grammar if they are too large to compile."""
    total = 0
    for schema in schemas:
        values: list[Any] = [schema]
        for value in values:
            if isinstance(value, dict | list) and len(values) <= MAX_VALUES:
                values += value.values() if isinstance(value, dict) else value
        objects = [value for value in values if isinstance(value, dict)]
        patterns = sum(
            isinstance(each.get("pattern"), str) + len(member(each, "patternProperties")) for each in objects
        )
        if len(values) > MAX_VALUES or len(objects) > MAX_OBJECTS or patterns > MAX_PATTERNS:
            raise ApiError(
                f"A schema may hold {MAX_OBJECTS} objects, {MAX_VALUES} values and {MAX_PATTERNS} patterns. "
                "Give a smaller one."
            )
        if (total := total + len(values)) > MAX_VALUES_IN_ALL:
            raise ApiError(
                f"A request's schemas may hold {MAX_VALUES_IN_ALL} values in all. Give fewer tools."
            )


def check_grammar(characters: int) -> None:
    if characters > MAX_GRAMMAR:
        raise ApiError("The schemas make too large a grammar. Give smaller ones, or lower `n`.")


def joined(separator: str, expressions: Iterable[str]) -> str:
    """Join the parts of a grammar, and give up as soon as it is too large. References can multiply it."""
    parts, characters = [], 0
    for expression in expressions:
        check_grammar(characters := characters + len(expression))
        parts.append(expression)
    return separator.join(parts)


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
                waiting.append(member(root, *pointer.split("/", _MAX_POINTER_STEPS)[1:]) | rest)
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
        if len(found) + len(waiting) > MAX_VALUES:
            break
    raise ApiError("A parameter's schema refers to itself, or has too many alternatives.", param="tools")
