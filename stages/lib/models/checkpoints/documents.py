"""Reads a checkpoint's JSON and text as editors save them, within stated limits."""

import json
from pathlib import Path
from typing import Any

from stages.errors import InputError
from stages.lib.sizes import format_size
from stages.unicode import decode_text

MAX_CONFIG_BYTES = 16 << 20
MAX_TABLE_BYTES = 100 << 20
"""This limits a shard index, a weight file's header or a tokenizer. safetensors has the same limit."""
MAX_DEPTH = 32


def read_document(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """Return the JSON object in a file of at most `limit` bytes."""
    return parse_document(_read_bytes(path, limit), str(path))


def read_text(path: Path) -> str:
    return decode_text(_read_bytes(path, MAX_TABLE_BYTES), path)


def parse_document(data: bytes, where: str) -> dict[str, Any]:
    """Return the JSON object in `data`. Errors say that it came from `where`."""
    too_deep = InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels. Check the file.")
    try:
        document = json.loads(decode_text(data, where), object_pairs_hook=_unambiguous)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}. Correct it, or download it again.") from error
    if not isinstance(document, dict):
        raise InputError(f"{where} must hold a JSON object, in braces. Correct it, or download it again.")
    if _too_deep(document):
        raise too_deep
    return document


def _read_bytes(path: Path, limit: int) -> bytes:
    try:
        if (size := path.stat().st_size) > limit:
            raise InputError(
                f"{path} has {size:,} bytes, over the limit of {format_size(limit)}. Check the file."
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] is not value and fields[key] != value:
                raise ValueError(f"{key!r} is given twice, with different values")
    return fields


def _too_deep(document: dict[str, Any]) -> bool:
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)
