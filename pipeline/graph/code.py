"""The code that a stage can run, found without importing it: source files and tool versions."""

import ast
import hashlib
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

from pipeline.cache.index import Index
from pipeline.graph.declaration import Stage
from stages.errors import InputError


class Code:
    """Reads each file and each version once per run."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.closure = cache(self._closure_of)
        self._module = cache(self._read_module)
        self._version = cache(tool_version)

    def tools(self, stage: Stage) -> dict[str, str | None]:
        return {tool: self._version(tool) for tool in stage.tools}

    def sources(self, stage: Stage, target: str) -> dict[str, str]:
        """The digest of every file that the stage can import, and of the data beside those files."""
        entry = stage.run.partition(":")[0]
        if _locate(entry) is None:
            raise InputError(f"stages/{stage.name} runs {entry}, which Python cannot find. Check PYTHONPATH.")
        return self.closure(entry, *(name.format(target=target) for name in stage.imports))

    def _closure_of(self, *roots: str) -> dict[str, str]:
        packages = {"stages", *(root.partition(".")[0] for root in roots)}
        pending = [name for root in roots for name in _expand(root)]
        seen: set[str] = set()
        digests: dict[str, str] = {}
        while pending:
            name = pending.pop()
            if name not in seen and name.partition(".")[0] in packages:
                seen.add(name)
                files, imports = self._module(name)
                digests |= files
                pending += [*imports, name.rpartition(".")[0]]
        return dict(sorted(digests.items()))

    def _read_module(self, name: str) -> tuple[dict[str, str], list[str]]:
        if (path := _locate(name)) is None:
            return {}, []
        is_package = path.name == "__init__.py"
        package = name if is_package else name.rpartition(".")[0]
        paths = [path, *_data_files(path.parent)] if is_package else [path]
        folder = Path(*package.split("."))
        digests = {(folder / at.relative_to(path.parent)).as_posix(): _digest(at) for at in paths}
        memo = f"imports:{name}:{next(iter(digests.values()))}"
        if (imports := self._index.get(memo)) is None:
            imports = _imports_of(path.read_bytes(), package)
            self._index.set(memo, imports)
        return digests, imports


def tool_version(name: str) -> str | None:
    try:
        distribution = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None
    # Parsing all of a long METADATA file as an e-mail would be a good part of a hit's time.
    line = re.search(r"^Version: *(\S+)", distribution.read_text("METADATA") or "", re.MULTILINE)
    # No stage uses an accelerator, so torch's builds for them share their artifacts.
    return re.sub(r"\+(cpu|cu\d+|rocm[\d.]+)$", "", line[1] if line else distribution.version)


@lru_cache(maxsize=1024)
def _imports_of(source: bytes, package: str) -> list[str]:
    """Whatever an import statement anywhere in the file could load."""
    try:
        return sorted(set(_imported_names(ast.parse(source), package)))
    except (SyntaxError, ImportError):  # the stage reports it, if it gets to import the file
        return []


def _imported_names(tree: ast.AST, package: str) -> Iterator[str]:
    """An import is a statement, so expressions, which are most of a tree, are not entered."""
    for node in ast.iter_child_nodes(tree):
        if not isinstance(node, ast.expr):
            yield from _imported_names(node, package)
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _locate(name: str) -> Path | None:
    top, *rest = name.split(".")
    if (spec := importlib.util.find_spec(top)) is None:
        return None
    if not rest:
        return Path(spec.origin) if spec.origin and spec.has_location else None
    for folder in spec.submodule_search_locations or ():
        for path in (Path(folder, *rest, "__init__.py"), Path(folder, *rest[:-1], f"{rest[-1]}.py")):
            # A file system that ignores case would take the class `Session` for session.py.
            if path.is_file() and any(at.stem == rest[-1] for at in Path(folder, *rest[:-1]).iterdir()):
                return path
    return None


def _expand(pattern: str) -> list[str]:
    package = pattern.removesuffix(".*")
    if package == pattern or (init := _locate(package)) is None:
        return [package]
    paths = [path.relative_to(init.parent).with_suffix("") for path in init.parent.rglob("*.py")]
    return [".".join([package, *path.parts]).removesuffix(".__init__") for path in paths]


def _data_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith((".", "__", "#")) or path.name.endswith((".py", ".pyc", "~", "py.typed")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not (path / "__init__.py").exists():
            yield from _data_files(path)


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
