"""Reads the JSON schemas that requests carry. A schema is a client's data, so it may have any shape."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from stages.errors import InputError
from stages.lib.runtime.replies.pieces import JsonObject

MAX_ALTERNATIVES = 1000
MAX_OBJECTS, MAX_VALUES = 500, 4000
"""llguidance recurses through references and properties, and a much larger schema overflows its stack."""
MAX_PATTERNS = 64
"""llguidance intersects a schema's patterns, in a time that grows with their number to a high power."""
MAX_VALUES_IN_ALL, MAX_PATTERNS_IN_ALL = 20_000, 1000
_STRING_RULES = frozenset({"pattern", "format", "allOf", "not"})
_MAX_POINTER_STEPS = 100
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def check_schemas(schemas: Iterable[JsonObject]) -> None:
    """Refuse the schemas of one grammar if they are too large to compile."""
    all_values = all_patterns = 0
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
            raise InputError(
                f"A schema may hold {MAX_OBJECTS} objects, {MAX_VALUES} values and {MAX_PATTERNS} patterns. "
                "Give a smaller one."
            )
        all_values, all_patterns = all_values + len(values), all_patterns + patterns
        if all_values > MAX_VALUES_IN_ALL or all_patterns > MAX_PATTERNS_IN_ALL:
            raise InputError(
                f"A request's schemas may hold {MAX_VALUES_IN_ALL} values in all, and {MAX_PATTERNS_IN_ALL} "
                "patterns. Give fewer tools."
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
    """Split a schema into those that a value may follow, each with one type or one constant.

    There are none for a schema that refers to itself, or has too many.
    """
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
    return []


def types_of(choices: Sequence[JsonObject]) -> set[str]:
    """Return the types that the alternatives name."""
    return {name for choice in choices if isinstance(name := choice.get("type"), str)}


def needs_quotes(choices: Sequence[JsonObject]) -> bool:
    """Return whether only the grammar of JSON can enforce these alternatives, so strings need its quotes."""
    return not choices or any(
        "type" not in choice or (choice["type"] == "string" and _STRING_RULES & choice.keys())
        for choice in choices
    )
