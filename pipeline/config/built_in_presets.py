"""The built-in presets use so little of Hydra that they are merged without it, which spares its import."""

from collections.abc import Mapping
from typing import Any

from pipeline.config import files


def merge_built_in(chosen: Mapping[str, str]) -> dict[str, Any]:
    """Return what `merge_with_hydra` gives for this choice of a preset in each group."""
    tree = files.read(files.BUILT_IN / "config.yaml")
    choices = {**_presets_in(tree.pop("defaults")), **chosen}
    for group, name in choices.items():
        preset = _read(group, name)
        tree = _merged(tree, preset if group == "seq" else {group: preset})
    return {**tree, "hydra": choices}


def default_presets() -> dict[str, str]:
    """Return the preset that each group has unless another is chosen."""
    return _presets_in(files.read(files.BUILT_IN / "config.yaml")["defaults"])


def _presets_in(defaults: list[Any]) -> dict[str, str]:
    return {group: name for entry in defaults if entry != "_self_" for group, name in entry.items()}


def _read(group: str, name: str) -> dict[str, Any]:
    """Return a preset's keys, over those of the presets that it names as its defaults."""
    own = files.read(files.BUILT_IN / group / f"{name}.yaml")
    tree: dict[str, Any] = {}
    for entry in own.pop("defaults", ["_self_"]):
        tree = _merged(tree, own if entry == "_self_" else _read(group, entry))
    return tree


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _merged(under.get(key), value) for key, value in over.items()}
