"""Applies the table of keywords to one call."""

import json
import re
from dataclasses import dataclass
from typing import Any

from stages.errors import InputError
from stages.lib.targets.ai100.options import ProgramSettings
from stages.lib.targets.ai100.qefficient.keywords import LACKING, ROWS, Call, Overrides, only_decodes
from stages.spelling import nearest

_TYPES = {keyword: kind for row in ROWS for keyword, kind in row.keywords.items()}
_KNOWN = {*_TYPES, *(keyword for gap in LACKING for keyword in gap.keywords)}
_TYPE_NAMES = {bool: "true or false", int: "a whole number", str: "text", list: "one or more whole numbers"}
_ON_BY_DEFAULT = ("aic_enable_depth_first", "replicate_kv_heads", "kv_offload")
"""For these, false says something."""
_OF_A_TOWER = ("model.source", "hw", "precision", "image_sizes", "model.use", "model.gguf_file")
_PER_PROGRAM = {f"hw.{name}" for name in vars(ProgramSettings())}


@dataclass(frozen=True)
class Translation:
    overrides: Overrides
    notes: list[str]
    lacking: dict[str, str]
    """The reason for each keyword that has no counterpart."""


def translate(keywords: dict[str, Any]) -> Translation:
    call = _read(keywords)
    if "skip_lang" in call and "skip_vision" in call:
        raise InputError("skip_lang and skip_vision leave nothing to build. Remove one.")
    overrides: Overrides = {"hw": "ai100"}
    notes = []
    for row in ROWS:
        if given := [keyword for keyword in row.keywords if keyword in call]:
            overrides |= (own := row.overrides(call))
            notes += [] if own else [f"{', '.join(given)}: {row.here}."]
    if unknown := [keyword for keyword in call if keyword not in _KNOWN]:
        overrides["hw.extra_flags"] = [_flag(keyword, call[keyword]) for keyword in unknown]
        notes += map(_flag_note, unknown)
    lacking = {
        keyword: gap.reason
        for gap in LACKING
        for keyword in gap.keywords
        if keyword in call and gap.applies(call)
    }
    return Translation(_for_its_program(overrides, call), notes, lacking)


def _read(keywords: dict[str, Any]) -> Call:
    nested = keywords.get("qaic_config") or {}
    if not isinstance(nested, dict):
        raise InputError('qaic_config must be an object, such as {"include_sampler": true}.')
    call = {}
    for name, value in (keywords | nested | {"qaic_config": None}).items():
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,99}", name):
            raise InputError(f"{name!r:.100} is no keyword. A keyword has letters, digits and underscores.")
        keyword = name.replace("-", "_")
        if value not in (None, []) and (value is not False or keyword in _ON_BY_DEFAULT):
            call[keyword] = _typed(keyword, value)
    return call


def _typed(keyword: str, value: Any) -> Any:
    if isinstance(value, str) and not value.isprintable():
        raise InputError(f"{keyword} is {value!r:.100}, which has a control character. Remove it.")
    kind = _TYPES.get(keyword, object)
    if kind is list:
        numbers = value if isinstance(value, list) else [value]
        if all(type(number) is int for number in numbers):
            return numbers
    elif kind in (object, type(value)):
        return value
    raise InputError(f"{keyword} is {json.dumps(value):.100}. Give {_TYPE_NAMES[kind]}.")


def _flag(keyword: str, value: Any) -> str:
    """QEfficient hands the compiler every keyword that it does not know."""
    if isinstance(value, list | dict):
        raise InputError(f"{keyword} is no keyword of QEfficient's, and a compiler's flag takes one value.")
    return "-" + keyword.replace("_", "-") + ("" if value is True else f"={value}")


def _flag_note(keyword: str) -> str:
    match = nearest(keyword, sorted(_KNOWN))
    return f"{keyword}: The compiler gets it as a flag." + (f" Did you mean {match}?" if match else "")


def _for_its_program(overrides: Overrides, call: Call) -> Overrides:
    """Keep the settings of a call for one program away from the others, so that two calls can be joined."""
    if "skip_lang" in call:
        kept = {*_OF_A_TOWER, *_PER_PROGRAM} - {"hw.partitions"}
        return {key: value for key, value in overrides.items() if key in kept}
    section = "hw.prefill" if "prefill_only" in call else "hw.decode" if only_decodes(call) else "hw"
    moved = {key: section + key.removeprefix("hw") for key in _PER_PROGRAM}
    return {moved.get(key, key): value for key, value in overrides.items()}
