"""Describes the config's keys, for `--help`, for completion and for the reference.

A key is a field of a dataclass, and the docstring under the field is its description. Its choices are those
of its type, or else the field's `choices` in its metadata.
"""

import ast
import dataclasses
import inspect
import itertools
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, replace
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pipeline.config import files
from pipeline.config.built_in_presets import merge_built_in
from pipeline.config.composition import Composer
from pipeline.config.conversion import Converter
from pipeline.engine.declaration import shown_names
from stages.lib.quantize.precision import Precision
from stages.lib.targets import find_target
from stages.lib.uses import use_names

_BOOLEANS = ("true", "false")


@dataclass(frozen=True)
class Key:
    name: str
    description: str
    default: Any = MISSING
    choices: tuple[str, ...] = ()
    """The words that it takes."""
    takes_numbers: bool = False
    takes_text: bool = False
    """Whether its value is free text, and so may be a path."""
    follows: str | None = None
    """The key whose value it takes while it is null, as `hw.decode.mos` takes that of `hw.mos`."""

    @property
    def meaning(self) -> str:
        """The description, followed by what the declaration says of the key's values."""
        sentences = [self.description, f"Null follows `{self.follows}`." * bool(self.follows)]
        if self.choices and self.choices != _BOOLEANS:
            *others, last = ["a number"] * self.takes_numbers + [f"`{word}`" for word in self.choices]
            sentences.append(f"It takes {', '.join(others)}{' or ' * bool(others)}{last}.")
        return " ".join(filter(None, sentences))

    @property
    def spelt_default(self) -> str:
        """The default as an override would give it, or nothing if there is none."""
        return "" if self.default is MISSING else spell(self.default)


@dataclass(frozen=True)
class Section:
    name: str
    """The start of its keys, such as `cache`. It is empty for the keys at the top."""
    description: str
    keys: tuple[Key, ...]


def sections(composer: Composer, precisions: Sequence[Precision] = tuple(Precision)) -> list[Section]:
    """Return every section but `hw`. The hardware decides which precisions there are to choose from."""
    # These are found by name, so their types cannot list them.
    found_choices = {
        "precision": tuple(map(str, precisions)),
        "speculation.precision": tuple(map(str, precisions)),
        "until": tuple(shown_names(composer.stages)),
        "model.use": tuple(use_names()),
    }
    # What the default model's preset sets holds for that model alone.
    defaults: dict[str, Any] = merge_built_in({}) | {"model": {}}
    kinds = get_type_hints(composer.schema)
    own: dict[str, list[Key]] = {"": []}
    for key in _keys(composer.schema, "", defaults):
        if choices := found_choices.get(key.name):
            key = replace(key, choices=choices, takes_text=False)
        if key.name != "hw":
            own.setdefault(key.name.partition(".")[0] * ("." in key.name), []).append(key)
    return [Section(name, _prose(kinds[name].__doc__) if name else "", tuple(own[name])) for name in own]


def hardware_section(target: str) -> Section:
    """Return the keys under `hw` of a built-in target, with the defaults of the preset of its name."""
    settings = find_target(target).settings
    keys = _keys(settings, "hw.", merge_built_in({"hw": target})["hw"])
    return Section("hw", _prose(settings.__doc__), tuple(keys))


def hardware_of(preset: str) -> tuple[str, tuple[Precision, ...]]:
    """Return the target of a built-in preset of `hw`, and the precisions that it has there."""
    values = merge_built_in({"hw": preset})["hw"]
    target = find_target(values["target"])
    return values["target"], target.precisions_for(Converter().convert(target.settings, values, "hw"))


def describe_preset(folders: Sequence[Path], group: str, name: str) -> str:
    """Return the first comment in a preset's file."""
    path = files.find(folders, f"{group}/{name}")
    comment = re.search(r"^# *(?!.*@package)(.+)", files.read_text(path) if path else "", re.MULTILINE)
    return comment[1].strip() if comment else ""


def field_docs(kind: type) -> dict[str, str]:
    """Return the docstrings that stand under the fields of a class and of its bases."""
    bases = [base for base in reversed(kind.__mro__) if inspect.get_annotations(base)]
    return {name: text for base in bases for name, text in _docs_in(base.__module__, base.__name__)}


def spell(value: Any) -> str:
    """Return a value as an override would give it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)


def first_sentence(text: str) -> str:
    return re.split(r"(?<=\.)\s", text, maxsplit=1)[0]


def _keys(kind: type, prefix: str, defaults: Mapping[str, Any]) -> Iterator[Key]:
    hints, docs = get_type_hints(kind), field_docs(kind)
    plain: dict[str, Key] = {}
    for field in dataclasses.fields(kind):
        name, hint, text = prefix + field.name, hints[field.name], docs.get(field.name, "")
        if dataclasses.is_dataclass(hint):
            for key in _keys(hints[field.name], f"{name}.", defaults.get(field.name, {})):
                outer = None if key.description else plain.get(key.name.removeprefix(f"{name}."))
                yield _following(outer, key.name, text) if outer else key
            continue
        default = field.default if field.default_factory is MISSING else field.default_factory()
        kinds = _alternatives(hint)
        words = [word for each in kinds if get_origin(each) is Literal for word in get_args(each)]
        choices = field.metadata.get("choices", _BOOLEANS if bool in kinds else words)
        takes_text = not choices and any(str in (each, *get_args(each)) for each in kinds)
        plain[field.name] = Key(
            name, text, defaults.get(field.name, default), tuple(choices), int in kinds, takes_text
        )
        yield plain[field.name]
        for item in _alternatives(get_args(hint)[1]) if get_origin(hint) is dict else ():
            if isinstance(item, type) and dataclasses.is_dataclass(item):
                yield from _keys(item, f"{name}.NAME.", {})


def _following(outer: Key, name: str, description: str) -> Key:
    return replace(outer, name=name, description=description, default=None, follows=outer.name)


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _docs_in(module: str, name: str) -> Iterator[tuple[str, str]]:
    for pair in itertools.pairwise(_class_bodies(module).get(name, ())):
        match pair:
            case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))):
                yield field, _prose(text)


@cache
def _class_bodies(module: str) -> dict[str, list[ast.stmt]]:
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: node.body for node in tree.body if isinstance(node, ast.ClassDef)}


def _prose(docstring: str | None) -> str:
    return " ".join((docstring or "").split())
