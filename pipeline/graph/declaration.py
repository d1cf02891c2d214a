"""The stage graph, as the files in conf/stages/ declare it."""

import graphlib
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pipeline.config import files
from pipeline.config.conversion import Converter
from stages.errors import InputError
from stages.spelling import hint

LOAD = "load"
"""The stage that every other follows. Their keys are known once it has run."""


@dataclass(frozen=True)
class Input:
    stage: str
    files: tuple[str, ...] = ()
    """Of load only: the files and folders/ whose content counts in the key, in place of load's key."""
    otherwise: tuple[str, ...] = ()
    """The parts to take, in order, if that stage has none named like the reader's own."""
    all_parts: bool = False
    """Pass a mapping from every part to its folder."""


@dataclass(frozen=True)
class Stage:
    name: str
    run: str
    """`module:function`, called as `run(out, options, progress, **inputs)`."""
    tasks: str
    """`module:function` from a `Request` to the stage's `Task`s, one per part. Imports nothing heavy."""
    inputs: dict[str, Input] = field(default_factory=dict)
    checkpoint: Literal["none", "weights", "all"] = "none"
    """Which of the checkpoint's files count in the key. Unless none, `run` is also given `checkpoint`."""
    imports: tuple[str, ...] = ()
    """Modules that `run` imports by a computed name. `package.*` is all of a package."""
    tools: tuple[str, ...] = ()
    """Distributions whose versions count in the key."""
    folder: str | dict[str, str] = "_stages/{stage}"
    """The artifact's place, before `-<key>`: one pattern, or one per part."""
    inside: str | None = None
    """The input whose folder holds this stage's."""
    standalone_with: str | None = None
    """An artifact that has this file is of use without the folder that holds it."""
    reproducible: bool = True
    describe: str | None = None
    """Of load only: `module:function` that gives the facts without writing anything."""


def read_stages(folders: Sequence[Path]) -> dict[str, Stage]:
    """Every declared stage, each after those that it reads."""
    stages = {}
    for name in files.names_in(folders, "stages"):
        path = files.find(folders, f"stages/{name}")
        assert path is not None
        stages[name] = Converter().convert(Stage, {**files.read(path), "name": name}, f"stages/{name}")
    for stage in stages.values():
        _check(stage, stages)
    sorter = graphlib.TopologicalSorter({name: _reads(stage) for name, stage in stages.items()})
    try:
        return {name: stages[name] for name in sorter.static_order()}
    except graphlib.CycleError as error:
        raise InputError(
            f"The stages {' -> '.join(error.args[1])} read each other. Break the loop."
        ) from error


def up_to(stages: dict[str, Stage], last: str | None) -> dict[str, Stage]:
    """The stage named, and all that it needs."""
    if last is None:
        return stages
    if last not in stages:
        raise InputError(f"until cannot be {last!r}. {hint(last, stages)}")
    wanted = {last}
    for stage in reversed(stages.values()):
        if stage.name in wanted:
            wanted.update(_reads(stage))
    return {name: stage for name, stage in stages.items() if name in wanted}


def function(reference: str) -> Any:
    return pkgutil.resolve_name(reference)


def _reads(stage: Stage) -> list[str]:
    return [] if stage.name == LOAD else [LOAD, *(source.stage for source in stage.inputs.values())]


def _check(stage: Stage, stages: dict[str, Stage]) -> None:
    where = f"stages/{stage.name}"
    for name, source in stage.inputs.items():
        if source.stage not in stages:
            raise InputError(f"{where} reads the stage {source.stage!r}. {hint(source.stage, stages)}")
        if source.files and source.stage != LOAD:
            raise InputError(f"{where}.inputs.{name} has files, which only {LOAD} offers. Remove them.")
    if stage.inside is not None and stage.inside not in stage.inputs:
        raise InputError(f"{where}.inside must name an input. {hint(stage.inside, stage.inputs)}")
    for pattern in stage.folder.values() if isinstance(stage.folder, dict) else [stage.folder]:
        if pattern.count("/") != (0 if stage.inside else 1) or pattern.startswith((".", "/")):
            raise InputError(f"{where}.folder must be NAME with `inside`, and SECTION/NAME without.")
