"""A miss is explained by how its recipe differs from the nearest earlier one."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.engine.actions import Action
from pipeline.engine.cache.manifest import SHA256
from pipeline.engine.cache.recipes import RecipeRecord, Recipes
from pipeline.engine.declaration import Input
from pipeline.engine.keys import Recipe

CANDIDATES = 100
"""Only so many of a stage's latest recipes are compared."""
NAMED = 3
FIRST = "first build"
PATHS = ("folder", "needs")
"""These parts of a recipe follow from its inputs, so they explain nothing."""
CHOSEN = ("options", "tools", "sources")
"""An option such as the target chooses what these parts hold. What comes or goes with it explains nothing."""


def why_missing(action: Action, recipes: Recipes) -> str:
    stage = action.node.stage
    earlier = (record for record in recipes.latest(stage.name, CANDIDATES) if _is_related(record, action))
    found = (differences(record.recipe, action.recipe, stage.inputs) for record in earlier)
    nearest: list[str] = min(filter(None, found), key=len, default=[FIRST])
    return ", ".join(nearest)


def _is_related(record: RecipeRecord, action: Action) -> bool:
    """Return whether the record is of the same subject, or of one that has the same contents."""
    node, recipe = action.node, action.recipe
    read = ["inputs", *(section for given in node.outside.values() for section in given.digests)]
    same_contents = all(record.recipe.get(section) == recipe[section] for section in read)
    same_subject = record.subject is not None and record.subject.name == node.subject.name
    return record.manifest.part == node.task.part and (same_subject or same_contents)


def differences(old: Recipe, new: Recipe, inputs: Mapping[str, Input]) -> list[str]:
    """Return short phrases such as "ctx_len 2048 -> 4096". `inputs` are those that the stage declares."""
    changes = {path: change for path, change in _changes(old, new).items() if path[0] not in PATHS}

    def under(section: str) -> dict[tuple[str, ...], tuple[Any, Any]]:
        return {path[1:]: changes.pop(path) for path in list(changes) if path[0] == section and path[1:]}

    phrases = [_arrow(path[-1], *change) for path, change in under("options").items()]
    phrases += [_arrow(path[-1], *change) for path, change in under("tools").items()]
    if weights := under("weights"):
        count = max(sum(change[side] is not None for change in weights.values()) for side in (0, 1))
        named = f" ({', '.join(sorted(path[-1] for path in weights))})" if len(weights) <= NAMED else ""
        phrases.append(f"{count} weight file{'s' * (count != 1)} changed{named}")
    phrases += _changed([path[-1] for path in (*under("files"), *under("outside"))], "files")
    phrases += _changed([path[-1] for path in under("sources")], "source files")
    read = under("inputs")
    files = [path[-1] for path, change in read.items() if SHA256.fullmatch(str(change[0] or change[1]))]
    whole = [path[0] for path in read if path[-1] not in files]
    phrases += _changed(list(dict.fromkeys(files)), "input files")
    phrases += dict.fromkeys(f"new {inputs[name].stage if name in inputs else name}" for name in whole)
    return phrases + [_arrow(path[-1], *change) for path, change in changes.items()]


def _changes(old: Recipe, new: Recipe) -> dict[tuple[str, ...], tuple[Any, Any]]:
    before, after = dict(_leaves(old)), dict(_leaves(new))
    paths = [path for path in after | before if before.get(path) != after.get(path)]
    shared = before.keys() & after.keys()
    if any(path[0] == "options" and path in shared for path in paths):
        paths = [path for path in paths if path in shared or path[0] not in CHOSEN]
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
