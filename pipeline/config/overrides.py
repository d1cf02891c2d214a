"""Overrides are read in Hydra's grammar, and also as people type paths and URLs in a shell."""

import itertools
import json
import math
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stages.errors import InputError
from stages.lib.settings import MACHINE_KEYS
from stages.spelling import hint

if TYPE_CHECKING:
    from hydra.core.override_parser.types import Override

MAX_BUILDS = 1024
MAX_DEPTH = 32
MAX_LENGTH = 65536
_OVERRIDE = re.compile(r"(?P<prefix>\+{0,2}|~)(?P<key>[A-Za-z_][\w./@-]*)\s*(?:=(?P<text>.*))?", re.DOTALL)
_PLAIN = re.compile(r"(?!(?:null|true|false|inf|nan)$)[a-z][\w./-]*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Setting:
    """One key with one value."""

    prefix: str
    key: str
    value: Any
    text: str
    """The value as it was typed."""

    def __str__(self) -> str:
        return self.prefix + self.key if self.prefix == "~" else f"{self.prefix}{self.key}={self.text}"


def expand(
    overrides: Sequence[str], *, multirun: bool, presets: Callable[[str], list[str]]
) -> list[tuple[Setting, ...]]:
    """Return the settings of each build of the sweep. Of two for one key, the later counts."""
    axes = {axis[0].key: axis for axis in (_axis(text, multirun, presets) for text in overrides)}
    if math.prod(map(len, axes.values())) > MAX_BUILDS:
        raise InputError(f"The sweep has more than {MAX_BUILDS} builds, which is the limit. Split it.")
    return list(itertools.product(*axes.values()))


def apply_setting(setting: Setting, tree: dict[str, Any]) -> None:
    """Set, merge or remove the setting's key in a tree of sections."""
    *sections, name = setting.key.split(".")
    for depth, section in enumerate(sections):
        if tree.get(section) is None:
            tree[section] = {}
        tree = tree[section]
        if not isinstance(tree, dict):
            raise InputError(f"Unknown key {setting.key}. Did you mean {'.'.join(sections[: depth + 1])}?")
    if setting.prefix == "~":
        if name not in tree:
            raise InputError(f"Cannot remove {setting.key}, which is not set. {hint(name, tree)}")
        del tree[name]
    elif isinstance(setting.value, dict) and isinstance(tree.get(name), dict):
        tree[name].update(setting.value)
    else:
        tree[name] = setting.value


def written(key: str, value: Any) -> str:
    """Return the override that gives the key this value: text, a number, true, false, or a list of them."""
    return f"{key}={_written(value)}"


def _written(value: Any) -> str:
    from hydra.core.override_parser.types import Quote, QuotedString

    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    return value if _PLAIN.fullmatch(value) else QuotedString(_literal(value), Quote.double).with_quotes()


def is_for_machine(override: str) -> bool:
    match = _OVERRIDE.fullmatch(override.strip())
    return match is not None and match["key"].partition(".")[0] in MACHINE_KEYS


def _axis(override: str, multirun: bool, presets: Callable[[str], list[str]]) -> list[Setting]:
    match = _OVERRIDE.fullmatch(override.strip())
    if not match or (match["text"] is None and match["prefix"] != "~"):
        raise InputError(
            f"Cannot read {override!r}. An override is key=value, with no spaces around the =, "
            "and in quotes if the value has a space."
        )
    prefix, key, text = match["prefix"], match["key"], (match["text"] or "").strip()
    if len(text) > MAX_LENGTH or max(_depths(text), default=0) > MAX_DEPTH:
        raise InputError(f"{key} is past the limits of {MAX_LENGTH} characters and {MAX_DEPTH} levels.")
    whole = Setting(prefix, key, _literal(text), text)
    if _PLAIN.fullmatch(text) or _is_path(text) or prefix == "~":
        return [whole]
    values = _values(key, text, presets)
    if len(values) > 1 and key in ("cache.dir", "cache.remote"):
        return [whole]
    if len(values) > 1 and is_for_machine(override):
        raise InputError(f"{key} cannot be swept: it holds for the whole run. Give one value.")
    if len(values) > 1 and not multirun:
        as_text = shlex.quote(f'{key}="{text}"')
        raise InputError(
            f"{override} has several values. To sweep over them, add -m. For a list, write "
            f"{shlex.quote(f'{key}=[{text}]')}. For text with a comma, write {as_text}."
        )
    if not values:
        raise InputError(f"{override} has no values. Give at least one.")
    return [Setting(prefix, key, value, typed) for value, typed in values]


def _values(key: str, text: str, presets: Callable[[str], list[str]]) -> list[tuple[Any, str]]:
    """Return each value that the text stands for, with its own text."""
    if len(pieces := _split(text)) > 1:
        if len(pieces) > MAX_BUILDS:
            return [(None, piece) for piece in pieces]  # too many to be worth parsing
        return [value for piece in pieces if piece for value in _values(key, piece, presets)]
    if re.fullmatch(r"0|[1-9][0-9]{0,17}", text):  # the commonest value, and Hydra's parser is slow to start
        return [(int(text), text)]
    parsed = None if _is_path(text) else _parse(text)
    if parsed is None:
        if text.startswith("[") and text.endswith("]"):
            return [([_values(key, item, presets)[0][0] for item in _split(text[1:-1]) if item], text)]
        if text.startswith(("[", "{", "range(", "choice(", "glob(")):
            raise InputError(f"Cannot read {key}={text}. Check its brackets, and put all of it in quotes.")
        return [(_literal(text), text)]
    if not parsed.is_sweep_override():
        return [(parsed.value(), text)]
    from hydra.core.override_parser.types import Glob, Transformer

    if isinstance(glob := parsed.value(), Glob):
        return [(name, name) for name in glob.filter(presets(key))]
    if not parsed.is_discrete_sweep():
        raise InputError(f"{key}={text} has no end of values. List them, or use range(start,stop,step).")
    values = itertools.islice(parsed.sweep_iterator(Transformer.encode), MAX_BUILDS + 1)
    return [_values(key, str(value), presets)[0] for value in values]


def _parse(text: str) -> "Override | None":
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        return OverridesParser.create().parse_overrides([f"key={text}"])[0]
    except (HydraException, ValueError):
        return None


def _depths(text: str) -> list[int]:
    """Give how deep in brackets each character is. A quoted one counts as one level more."""
    depth, quote, depths = 0, "", []
    for before, character in itertools.pairwise("," + text):
        if quote:
            quote = "" if character == quote and before != "\\" else quote
        elif character in "'\"" and before in ",[({:= ":
            quote = character
        else:
            depth += (character in "[({") - (character in "])}")
        depths.append(depth + bool(quote) + (before == "\\"))
    return depths


def _split(text: str) -> list[str]:
    """Cut at the commas that are outside brackets and quotes."""
    cuts = [at for at, depth in enumerate(_depths(text)) if depth == 0 and text[at] == ","]
    return [text[start + 1 : stop].strip() for start, stop in itertools.pairwise([-1, *cuts, len(text)])]


def _is_path(text: str) -> bool:
    """Return whether it names something on disk, and is no plain value that a file is also called."""
    return not re.fullmatch(r"[\w.+-]*", text) and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


def _literal(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
