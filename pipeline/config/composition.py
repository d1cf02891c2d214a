"""The presets are merged; then the overrides are applied and the result is checked."""

import copy
import dataclasses
import os
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.config import files
from pipeline.config.built_in_presets import merge_built_in
from pipeline.config.conversion import Converter, leaves
from pipeline.config.limits import SECTION, ChooseSettings
from pipeline.config.overrides import Setting, apply_setting, expand
from pipeline.config.stages import DeclaredStage, read_stages, settings_owners
from stages.errors import InputError
from stages.lib.request import Request
from stages.lib.settings import Config
from stages.lib.targets import find_target, target_names
from stages.spelling import hint, nearest

GROUPS = ("model", "hw", "seq")


class Composer:
    """Composes configs from the built-in conf/, under the user's own folder and primary file if any."""

    def __init__(
        self, config_dir: Path | None = None, config_name: str | None = None, *, has_primary: bool = True
    ) -> None:
        own = [Path(os.path.expanduser(config_dir)).absolute()] if config_dir else []  # noqa: PTH111
        if own and not own[0].is_dir():
            raise InputError(f"--config-dir {own[0]} is not a folder. Check the path.")
        self.folders = [*own, files.BUILT_IN]
        self.stages = read_stages(own)
        self.schema = _with_sections(settings_owners(self.stages))
        self._primary = _read_primary(own, config_name) if has_primary else {}
        has_own_presets = any((folder / group).is_dir() for folder in own for group in GROUPS)
        self._is_built_in = not has_own_presets and not self._primary
        self._choices = _take_choices(self._primary)
        self._trees: dict[tuple[str, ...], dict[str, Any]] = {}

    def presets(self, group: str) -> list[str]:
        return files.names_in(self.folders, group)

    def sweep(self, overrides: Sequence[str], *, multirun: bool) -> list[tuple[Setting, ...]]:
        return expand(overrides, multirun=multirun, presets=self.presets)

    def request_for(self, overrides: Sequence[str]) -> Request:
        """Compose overrides that give each key one value."""
        (settings,) = self.sweep(overrides, multirun=False)
        return self.compose(settings)

    def compose(self, settings: Sequence[Setting]) -> Request:
        chosen = {setting.key: setting for setting in (*self._choices, *settings)}
        if (model := chosen.get("model")) and self._is_source(model):
            chosen = {"model.source": dataclasses.replace(chosen.pop("model"), key="model.source"), **chosen}
        presets = tuple(self._preset(setting) for setting in chosen.values() if self._is_group(setting))
        if presets not in self._trees:
            self._trees[presets] = self._merge_presets(presets)
        tree = copy.deepcopy(self._trees[presets])
        runtime = tree.pop("hydra")
        values = [setting for setting in chosen.values() if not self._is_group(setting)]
        for setting in values:
            apply_setting(setting, tree)
        if isinstance(tree["model"], dict):
            self._forget_other_model(tree["model"], runtime["model"], chosen)
        config = _check(self.schema, _resolve(tree), {setting.key: setting.text for setting in values})
        defaults = files.read(files.BUILT_IN / "seq/default.yaml").items()
        untouched = {key for key, value in defaults if getattr(config, key) == value}
        return Request(config, frozenset(untouched - chosen.keys() - self._primary.keys()))

    def _is_group(self, setting: Setting) -> bool:
        group = setting.key.partition("@")[0]
        return not isinstance(setting.value, dict) and any((at / group).is_dir() for at in self.folders)

    def _is_source(self, model: Setting) -> bool:
        name = model.value if isinstance(model.value, str) else model.text
        if isinstance(model.value, dict) or name in self.presets("model"):
            return False
        is_path = "/" in name or name.startswith("~") or name.endswith(".gguf")
        return is_path or (bool(name) and os.path.exists(model.text))  # noqa: PTH110

    def _preset(self, setting: Setting) -> str:
        group = setting.key.partition("@")[0]
        name = setting.value if isinstance(setting.value, str) else setting.text
        if group in GROUPS and setting.prefix == "~":
            raise InputError(f"The group {group} cannot be removed. Choose a preset: {group}=NAME.")
        if setting.prefix != "~" and not files.find(self.folders, f"{group}/{name}"):
            others = " A Hub id is Owner/Name, and a folder must exist." if group == "model" else ""
            raise InputError(
                f"There is no {group} preset {name!r}. {hint(name, self.presets(group))}{others}"
            )
        prefix = "" if setting.key in GROUPS else setting.prefix
        return str(setting) if prefix == "~" else f"{prefix}{setting.key}='{name}'"

    def _merge_presets(self, presets: tuple[str, ...]) -> dict[str, Any]:
        plain = [re.fullmatch(r"(\w+)='(\w+)'", preset) for preset in presets]
        chosen = {match[1]: match[2] for match in plain if match and match[1] in GROUPS}
        if self._is_built_in and len(chosen) == len(presets):
            return merge_built_in(chosen)
        from pipeline.config.hydra_presets import merge_with_hydra

        return merge_with_hydra(self.folders, self._primary, presets)

    def _forget_other_model(self, model: dict[str, Any], preset: str, typed: Collection[str]) -> None:
        """Once another source or miniature is named, what the preset says of its own no longer holds."""
        path = files.find(self.folders, f"model/{preset}")
        own = files.read(path) if path else {}
        if any(model.get(key) not in (None, own.get(key)) for key in ("source", "miniature")):
            for key in ("source", "revision", "subfolder", "gguf_file", "miniature", "real_preset"):
                if f"model.{key}" not in typed and model.get(key) == own.get(key):
                    model[key] = None


def _read_primary(own: list[Path], name: str | None) -> dict[str, Any]:
    path = files.find(own or [Path()], name or "config") if own or name else None
    if path is None and name not in (None, "config", "config.yaml"):
        others = files.names_in(own or [Path()])
        remedy = hint(str(name), others) if others else "Name its folder with --config-dir."
        raise InputError(f"There is no config {name!r} in {own[0] if own else 'this folder'}. {remedy}")
    return files.read(path) if path else {}


def _take_choices(primary: dict[str, Any]) -> list[Setting]:
    """Put the built-in config under the user's, whose choices of presets then act as first overrides."""
    choices = {group: primary.pop(group) for group in GROUPS if isinstance(primary.get(group), str)}
    defaults = ["/config"]
    listed = primary.get("defaults") or []
    if not isinstance(listed, list):
        raise InputError("defaults must be a list, with lines like `- hw: ai100`.")
    for entry in listed:
        key, value = next(iter(entry.items()), ("", "")) if isinstance(entry, dict) else (entry, None)
        group = str(key).removeprefix("override ").lstrip("/")
        if group in GROUPS and isinstance(value, str):
            choices.setdefault(group, value)
        elif group != "config" and not group.startswith("hydra/"):
            defaults.append(entry)
    primary["defaults"] = defaults if "_self_" in defaults else [*defaults, "_self_"]
    return [Setting("", group, name, name) for group, name in choices.items()]


def _resolve(tree: dict[str, Any]) -> Any:
    if "${" not in repr(tree):
        return tree
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        return OmegaConf.to_container(OmegaConf.create(tree), resolve=True)
    except (OmegaConfBaseException, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot resolve {getattr(error, 'full_key', 'the config')}: {cause}") from error


def _with_sections(stages: Iterable[DeclaredStage]) -> type[Config]:
    """Return the config's schema, with sections for `choose` and for each stage that has settings."""
    taken = {field.name for field in dataclasses.fields(Config)} | {SECTION}
    sections: list[tuple[str, Any]] = [(SECTION, ChooseSettings)]
    for stage in stages:
        if (name := stage.section or stage.name) in taken or not name.isidentifier():
            raise InputError(
                f"stages/{stage.name} cannot have a config section of that name. Rename the file."
            )
        if not dataclasses.is_dataclass(settings := stage.resolve("settings")):
            raise InputError(f"stages/{stage.name}.settings must name a dataclass, as `module:Class`.")
        sections.append((name, settings))
    return _schema(tuple(sections))


@cache
def _schema(sections: tuple[tuple[str, Any], ...]) -> type[Config]:
    return dataclasses.make_dataclass("Config", sections, bases=(Config,), frozen=True, kw_only=True)


def _check(schema: type[Config], tree: dict[str, Any], texts: dict[str, str]) -> Config:
    target = tree["hw"].get("target") if isinstance(tree.get("hw"), dict) else None
    settings = find_target(str(target)).settings
    keys = [*GROUPS, *dict(leaves(schema)), *dict(leaves(settings, "hw."))]
    for name in tree["hw"].keys() - {field.name for field in dataclasses.fields(settings)}:
        _refuse_key_of_other_target(f"hw.{name}", str(target), keys)
    converter = Converter(keys, texts)
    tree["hw"] = dataclasses.asdict(converter.convert(settings, tree["hw"], "hw"))
    sections = {field.name: None for field in dataclasses.fields(schema) if field.kw_only}
    config: Config = converter.convert(schema, sections | tree)
    return config


def _refuse_key_of_other_target(key: str, target: str, keys: list[str]) -> None:
    owners = {
        f"hw.{field.name}": other
        for other in target_names()
        for field in dataclasses.fields(find_target(other).settings)
    }
    if (match := nearest(key, [*keys, *owners])) in owners and match not in keys:
        raise InputError(f"Unknown key {key} for {target}. Did you mean hw={owners[match]} {match}?")
