"""YAML files are read as editors save them, within limits, from the folders that Hydra searches."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from pipeline.config.overrides import MAX_DEPTH
from stages.errors import InputError
from stages.lib.sizes import format_size
from stages.unicode import decode_lines

MAX_BYTES = 2**20
MAX_VALUES = 10_000
SUFFIXES = (".yaml", ".yml")

_PACKAGE = Path(__file__).parent.parent
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
"""A wheel has conf/ inside the package; a checkout has it beside."""

_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):
    """Refuses a repeated key, and drops YAML 1.1's surprises: dates, base 60 and octal."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if re.match(r"[+-]?0\d|.*:", node.value):
            return node.value
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)


def find(folders: Sequence[Path], name: str) -> Path | None:
    """Return the first file of that name, whose suffix may be left out."""
    names = [name] if name.lower().endswith(SUFFIXES) else [name + suffix for suffix in SUFFIXES]
    try:
        return next((path for folder in folders for n in names if (path := folder / n).is_file()), None)
    except OSError:  # a name too long for the file system
        return None


def names_in(folders: Sequence[Path], group: str = "") -> list[str]:
    paths = [
        path for folder in folders for suffix in SUFFIXES for path in folder.glob(f"./{group}/*{suffix}")
    ]
    return sorted({path.stem for path in paths if not path.name.startswith(".")})


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > limit:
        raise InputError(f"{path} is over {format_size(limit)}, the limit for such a file.")
    return decode_lines(data, path)


def parse(text: str, where: object) -> dict[str, Any]:
    try:
        _check_limits(text, where)
        documents = [tree for tree in yaml.load_all(text, _Loader) if tree is not None] or [{}]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        tabs = " Indent with spaces, not tabs." if "\t" in "".join(text.split("\n")[line : line + 1]) else ""
        raise InputError(f"{where}, line {line + 1}, is not valid YAML: {error.problem}.{tabs}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where} is not valid YAML: {str(error).splitlines()[0]}.") from error
    if len(documents) > 1 or not isinstance(documents[0], dict):
        raise InputError(f"{where} must hold one set of lines like `key: value`.")
    return _without_aliases(documents[0])


def read(path: Path) -> dict[str, Any]:
    return parse(read_text(path), path)


def _without_aliases(tree: Any) -> Any:
    """Return a copy in which each alias is a value of its own, so that an override changes only one."""
    if isinstance(tree, dict):
        return {key: _without_aliases(value) for key, value in tree.items()}
    return list(map(_without_aliases, tree)) if isinstance(tree, list) else tree


def _check_limits(text: str, where: object) -> None:
    """Count an alias as all that it stands for, before anything is expanded."""
    values, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            values += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # until it ends, an alias to it would be a loop
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        if values > MAX_VALUES or len(opened) > MAX_DEPTH:
            raise InputError(f"{where} is past the limits of {MAX_VALUES} values and {MAX_DEPTH} levels.")
