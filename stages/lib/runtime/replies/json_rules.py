"""Hands a JSON schema to llguidance, and says which keyword it cannot enforce."""

import json
from collections.abc import Callable
from typing import Any

from stages.errors import InputError
from stages.lib.runtime.replies.pieces import JsonObject
from stages.lib.runtime.replies.schemas import member
from stages.lib.runtime.sampling.grammar import grammar_fault

_SPACING = {"whitespace_flexible": False, "key_separator": ": "}
"""A model that is free to write white space may write nothing else."""
_DATA = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def json_rule(schema: JsonObject, strict: bool, comma: str = ", ") -> str:
    """Return a grammar's expression for the values of a schema.

    A keyword that llguidance cannot enforce fails a strict one, and is passed over in any other.
    """
    options = _SPACING | {"item_separator": comma, "lenient": not strict, "coerce_one_of": not strict}
    own = schema if strict else _changed(schema, _without_hard_patterns)
    return f"%json {json.dumps({**own, 'x-guidance': options})}"


def check_enforceable(schema: JsonObject, strict: bool, subject: str) -> None:
    """Raise an error that names the subject and the keyword, if the schema cannot be enforced."""
    if not (fault := grammar_fault(f"start: {json_rule(schema, strict)}")):
        return
    if strict and not grammar_fault(f"start: {json_rule(_changed(schema, _without_hard_patterns), strict)}"):
        fault = "a `pattern` is not valid, or has a look-around or a back-reference"
    remedy = "Change that, or leave out `strict`" if strict else "Change that"
    raise InputError(f"{subject} cannot be enforced: {fault.rstrip('.')}. {remedy}.")


def _without_hard_patterns(schema: JsonObject) -> JsonObject:
    dropped: tuple[str, ...] = ()
    if isinstance(pattern := schema.get("pattern"), str) and _is_hard(pattern):
        dropped += ("pattern",)
    if any(map(_is_hard, member(schema, "patternProperties"))):
        dropped += ("patternProperties", "additionalProperties")
    return {keyword: value for keyword, value in schema.items() if keyword not in dropped}


def _is_hard(pattern: str) -> bool:
    return bool(grammar_fault(f"start: %json {json.dumps({'type': 'string', 'pattern': pattern})}"))


def _changed(schema: Any, change: Callable[[JsonObject], JsonObject]) -> Any:
    """Return a copy in which the schema and every schema inside it are changed."""
    if isinstance(schema, list):
        return [_changed(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema

    def inner(keyword: str, value: Any) -> Any:
        if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
            return {name: _changed(each, change) for name, each in value.items()}
        return value if keyword in _DATA else _changed(value, change)

    return {keyword: inner(keyword, value) for keyword, value in change(schema).items()}
