"""A source file counts in a key by its syntax tree, so comments, docstrings and layout change nothing."""

import ast
import hashlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.engine.keys import HASH_LENGTH


@dataclass(frozen=True)
class Syntax:
    digest: str
    imports: tuple[str, ...] = ()
    """Whatever loading the file could import."""
    late_imports: tuple[str, ...] = ()
    """Whatever its functions could import when they are called."""


def read_syntax(source: bytes, package: str) -> Syntax:
    try:
        tree = ast.parse(source)
        found = sorted(set(_imports(tree, package, late=False)))
    except (SyntaxError, ImportError, ValueError):  # The stage reports it, if it gets to import the file.
        return Syntax(digest_of(source))
    words: list[str] = []
    _spell(tree, words)
    return Syntax(
        digest_of(" ".join(words).encode()),
        tuple(name for name, late in found if not late),
        tuple(name for name, late in found if late),
    )


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:HASH_LENGTH]


def _spell(node: ast.AST, words: list[str]) -> None:
    """Unlike `ast.dump`, this leaves out empty fields, which each version of Python adds more of."""
    words.append(f"{type(node).__name__}(")
    for name in node._fields:
        value = getattr(node, name, None)
        if value is None or value == []:
            continue
        words.append(name)
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, ast.AST):
                words.append(ascii(item))
            elif not _is_prose(item):
                _spell(item, words)
    words.append(")")


def _is_prose(node: ast.AST) -> bool:
    """Return whether the node is a string that stands alone, as the docstring of a function or field does."""
    return type(node) is ast.Expr and type(node.value) is ast.Constant and type(node.value.value) is str


def _imports(tree: ast.AST, package: str, *, late: bool) -> Iterator[tuple[str, bool]]:
    """An import is a statement, so expressions, which are most of a tree, are not entered."""
    for node in ast.iter_child_nodes(tree):
        match node:
            case ast.expr():
                pass
            case ast.Import(names):
                yield from ((alias.name, late) for alias in names)
            case ast.ImportFrom(module, names, level):
                base = importlib.util.resolve_name("." * level + (module or ""), package)
                yield from ((name, late) for name in (base, *(f"{base}.{alias.name}" for alias in names)))
            case ast.If(ast.Name("TYPE_CHECKING"), _, []):
                pass
            case _:
                inside = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
                yield from _imports(node, package, late=late or inside)
