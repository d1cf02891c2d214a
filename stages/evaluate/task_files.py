"""Finds the files that a user's own harness tasks read, so that they count in the key by their content."""

import ast
import glob
import os
import site
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from stages.errors import InputError
from stages.evaluate.options import Suite


class _Function(str):
    """The value of a `!function` tag, which is `module.name`."""


class _Loader(yaml.SafeLoader):
    """Reads a task file without importing the functions that it names."""


_Loader.add_constructor("!function", lambda loader, node: _Function(node.value))


def is_file(task: str) -> bool:
    """Return whether an entry of `evaluate.tasks` is a path, and not a name."""
    return task.lower().endswith((".yaml", ".yml"))


def read_task(path: Path) -> dict[str, Any]:
    """Return the keys of a task file, without those that it includes."""
    try:
        with path.open("rb") as file:
            config = yaml.load(file, _Loader)
    except OSError as error:
        raise InputError(f"Cannot read the task file {path}: {error.strerror}. Check the path.") from error
    except yaml.YAMLError as error:
        raise InputError(f"The task file {path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a task file. One has keys such as `task` and `dataset_path`.")
    return config


def files_of(suite: Suite) -> list[Path]:
    """Return the suite's task files, the files that they include, their functions' modules and their data."""
    pending = [Path(task) for task in suite.tasks if is_file(task)]
    if suite.include_path:
        if not Path(suite.include_path).is_dir():
            raise InputError(f"evaluate.include_path is {suite.include_path}, which is not a folder.")
        pending += Path(suite.include_path).rglob("*.yaml")
    found: set[Path] = set()
    seen: set[Path] = set()
    while pending:
        if (path := pending.pop()).resolve() not in seen:
            seen.add(path.resolve())
            config = read_task(path)
            pending += [path.parent / name for name in _texts(config.get("include"))]
            found |= {path, *_modules(config, path.parent), *local_data(config)}
    return sorted(found)


def _modules(config: dict[str, Any], folder: Path) -> set[Path]:
    """Return the modules of the task's functions, and the user's own modules that those import in turn."""
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    own = (root for root in sys.path if not any(map(Path(root).is_relative_to, installed)))
    roots = [Path(os.path.relpath(root or ".")) for root in own]  # A file's path is its name in the key.
    pending = [(folder, text.rpartition(".")[0]) for text in _texts(config) if isinstance(text, _Function)]
    found: set[Path] = set()
    while pending:
        beside, name = pending.pop()
        for module in _sources(name, [beside, *roots]):
            if module not in found:
                found.add(module)
                pending += _imports(module)
    return found


def _sources(name: str, roots: list[Path]) -> list[Path]:
    """Return the files that importing a module runs, from the first of these folders that has any."""
    parts = name.split(".")
    stems = [Path(*parts[:end]) for end in range(1, len(parts) + 1)]
    for root in roots if parts[0] not in ("", "pipeline", "stages") else ():
        candidates = (root / file for stem in stems for file in (f"{stem}.py", stem / "__init__.py"))
        if files := [path for path in candidates if path.is_file()]:
            return files
    return []


def _imports(module: Path) -> Iterator[tuple[Path, str]]:
    """Yield each name that the module may import, with the folder in which to look first."""
    with suppress(SyntaxError, ValueError, OSError):  # The harness says what is wrong with it.
        for node in ast.walk(ast.parse(module.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module.parent, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                folder = module.absolute().parents[node.level - 1] if node.level > 1 else module.parent
                yield from ((folder, ".".join(filter(None, [node.module, each.name]))) for each in node.names)


def local_data(config: dict[str, Any]) -> Iterator[Path]:
    """The `datasets` library looks for these from the working folder. What is not there is on the Hub."""
    if (source := config.get("dataset_path")) and Path(str(source)).is_dir():
        yield Path(source)
    elif isinstance(arguments := config.get("dataset_kwargs"), dict):
        folder = Path(str(arguments.get("data_dir") or ""))
        patterns = list(_texts(arguments.get("data_files"))) or ["*"] * bool(arguments.get("data_dir"))
        for pattern in patterns:
            yield from map(Path, glob.glob(str(folder / pattern), recursive=True))  # noqa: PTH207
    tasks = config.get("task")
    for member in tasks if isinstance(tasks, list) else ():  # A group may define its tasks in place.
        yield from local_data(member) if isinstance(member, dict) else ()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
