"""Finds the code that a stage can run, without importing it: its source files and its tools' versions."""

import dataclasses
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from pipeline.engine.cache.index import Index
from pipeline.engine.keys import FORMAT
from pipeline.engine.syntax import Syntax, digest_of, read_syntax
from stages.records import RecordError, decode
from stages.tasks import Code

_read_syntax = lru_cache(maxsize=1024)(read_syntax)
_NO_DATA = (".py", ".pyc", ".so", "~", "py.typed")
"""A compiled library counts by its source, since its bytes depend on the compiler."""


class CodeReader:
    """Reads each file and each version once per run."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.sources = cache(self._sources)
        self._module = cache(self._read_module)
        self._version = cache(tool_version)
        self._listing = cache(_listing)
        self._top_level = cache(importlib.util.find_spec)

    def recipe(self, code: Code) -> dict[str, dict[str, str | None] | dict[str, str]]:
        """Return the sections of a recipe that describe the code."""
        return {"tools": {tool: self._version(tool) for tool in code.tools}, "sources": self.sources(code)}

    def locate(self, name: str) -> Path | None:
        """Return the source file of a module.

        Folders are listed, since a file system that ignores case would find session.py for `Session`.
        """
        top, *rest = name.split(".")
        if (spec := self._top_level(top)) is None:
            return None
        if not rest:
            return Path(spec.origin) if spec.origin and spec.has_location else None
        for root in spec.submodule_search_locations or ():
            folder, last = "/".join([root, *rest[:-1]]), rest[-1]
            if last in self._listing(folder) and "__init__.py" in self._listing(f"{folder}/{last}"):
                return Path(folder, last, "__init__.py")
            if f"{last}.py" in self._listing(folder):
                return Path(folder, f"{last}.py")
        return None

    def _expand(self, pattern: str) -> list[str]:
        package = pattern.removesuffix(".*")
        if package == pattern or (init := self.locate(package)) is None:
            return [package]
        paths = [path.relative_to(init.parent).with_suffix("") for path in init.parent.rglob("*.py")]
        return [".".join([package, *path.parts]).removesuffix(".__init__") for path in paths]

    def _sources(self, code: Code) -> dict[str, str]:
        """Return the digest of every file that the code can import, and of the data beside those files."""
        packages = {"stages", *(name.partition(".")[0] for name in (*code.modules, *code.dispatchers))}
        pending = [*code.dispatchers, *(name for pattern in code.modules for name in self._expand(pattern))]
        shallow = set(code.dispatchers) - set(code.modules)
        seen: set[str] = set()
        digests: dict[str, str] = {}
        while pending:
            name = pending.pop()
            if name not in seen and name.partition(".")[0] in packages:
                seen.add(name)
                files, syntax = self._module(name)
                digests |= files
                pending += [*syntax.imports, name.rpartition(".")[0]]
                pending += () if name in shallow else syntax.late_imports
        return dict(sorted(digests.items()))

    def _read_module(self, name: str) -> tuple[dict[str, str], Syntax]:
        if (path := self.locate(name)) is None:
            return {}, Syntax("")
        is_package = path.name == "__init__.py"
        package = name if is_package else name.rpartition(".")[0]
        syntax = self._syntax(path.read_bytes(), package)
        folder = package.replace(".", "/")
        digests = {f"{folder}/{path.name}": syntax.digest}
        for data in _data_files(path.parent) if is_package else ():
            digests[f"{folder}/{data.relative_to(path.parent).as_posix()}"] = digest_of(data.read_bytes())
        return digests, syntax

    def _syntax(self, source: bytes, package: str) -> Syntax:
        memo = f"syntax:{FORMAT}:{package}:{digest_of(source)}"
        with suppress(RecordError):
            return decode(Syntax, self._index.get(memo))
        syntax = _read_syntax(source, package)
        self._index.set(memo, dataclasses.asdict(syntax))
        return syntax


def tool_version(name: str) -> str | None:
    try:
        distribution = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None
    # Parsing all of a long METADATA file as an e-mail would be a good part of a hit's time.
    line = re.search(r"^Version: *(\S+)", distribution.read_text("METADATA") or "", re.MULTILINE)
    # No stage uses an accelerator, so torch's builds for them share their artifacts.
    return re.sub(r"\+(cpu|cu\d+|rocm[\d.]+)$", "", line[1] if line else distribution.version)


def _listing(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder))  # noqa: PTH208 (paths would take much of a hit's time)
    except OSError:
        return set()


def _data_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith((".", "__", "#")) or path.name.endswith(_NO_DATA):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (path / "__init__.py").exists():
            yield from _data_files(path)
