"""Why a node is a miss: how its recipe differs from that of the nearest earlier artifact."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.cache.catalogue import subfolders
from pipeline.cache.manifest import MANIFEST, Manifest, ManifestError
from pipeline.cache.store import Store
from pipeline.graph.keys import Recipe
from pipeline.graph.nodes import Node

CANDIDATES = 100
"""Only so many of the latest artifacts beside a node's place are compared with it."""
NAMED = 3
FIRST = "first build"


def why_missing(node: Node, store: Store, reasons: Mapping[Node, str]) -> str:
    """`reasons` has those of the misses before it."""
    folder = store.root / node.place.parent
    prefix = node.place.name.removesuffix(node.key)
    paths = [folder / name / MANIFEST for name in subfolders(folder) if name.startswith(prefix)]
    latest = sorted(paths, key=_written, reverse=True)[:CANDIDATES]
    found = [differences(recipe, node.recipe) for path in latest if (recipe := _recipe(path))]
    if nearest := min(filter(None, found), key=len, default=None):
        return ", ".join(nearest)
    if node.parent and reasons.get(node.parent, FIRST) != FIRST:
        return f"new {node.parent.stage.name}"
    return FIRST


def differences(old: Recipe, new: Recipe) -> list[str]:
    """Short phrases such as "ctx_len 2048 -> 4096"."""
    changes = _changes(old, new)

    def under(section: str) -> dict[tuple[str, ...], tuple[Any, Any]]:
        return {path[1:]: changes.pop(path) for path in list(changes) if path[0] == section and path[1:]}

    phrases = [_arrow(path[-1], *change) for path, change in under("options").items()]
    phrases += [_arrow(path[-1], *change) for path, change in under("tools").items()]
    if weights := under("weights"):
        count = max(sum(change[side] is not None for change in weights.values()) for side in (0, 1))
        named = f" ({', '.join(sorted(path[-1] for path in weights))})" if len(weights) <= NAMED else ""
        phrases.append(f"{count} weight file{'s' * (count != 1)} changed{named}")
    phrases += _changed([path[-1] for path in under("files")], "checkpoint files")
    phrases += _changed([path[-1] for path in under("sources")], "source files")
    inputs = [path[-1] if "." in path[-1] else f"its {path[0]}" for path in under("inputs")]
    phrases += _changed(list(dict.fromkeys(inputs)), "inputs")
    return phrases + [_arrow(path[-1], *change) for path, change in changes.items()]


def _changes(old: Recipe, new: Recipe) -> dict[tuple[str, ...], tuple[Any, Any]]:
    before, after = dict(_leaves(old)), dict(_leaves(new))
    paths = [path for path in after | before if before.get(path) != after.get(path)]
    return {path: (before.get(path), after.get(path)) for path in paths}


def _leaves(tree: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value


def _arrow(name: str, *values: Any) -> str:
    old, new = (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":")) for value in values
    )
    return f"{name} {old} -> {new}"


def _changed(names: list[str], kind: str) -> list[str]:
    return [f"{len(names)} {kind} changed"] if len(names) > NAMED else [f"{name} changed" for name in names]


def _written(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _recipe(path: Path) -> Recipe | None:
    try:
        return Manifest.read(path).recipe
    except (OSError, ManifestError):
        return None
