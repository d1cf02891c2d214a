"""The files in conf/stages/ declare the stage graph, with the fields of `DeclaredStage`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pipeline.config import files
from pipeline.config.conversion import Converter
from pipeline.engine.declaration import Stage, function, in_order
from stages.errors import InputError

LOAD = "load"
"""The stage that every other follows. Their tasks are known once it has run."""
COMPILE = "compile"
"""The stage whose artifacts are programs."""
ATTACH = "attach"
"""The stage that links them again with `model.adapters`. A build that has any runs these programs."""
PREFIXES = "prefixes"
"""The stage whose artifacts hold the state that programs start from."""
REPORT = "report.json"


@dataclass(frozen=True, kw_only=True)
class DeclaredStage(Stage):
    """A stage, with what turns a build's config into its nodes."""

    tasks: str
    """`module:function` from a `Request` to the stage's tasks, one per part. It imports nothing heavy."""
    settings: str | None = None
    """`module:Class` of the dataclass that checks the config's section with the stage's name."""
    section: str | None = None
    """The name of that section, if it is not the stage's."""
    report: str | None = None
    """The name under which the artifact's report.json joins each build's result. Its `summary` is printed."""
    on_request: bool = False
    """Whether it has tasks only if the config asks for them. A user's stage that is named like such a stage
    of ours must set this too, and then takes its place."""
    checkpoint: Literal["none", "weights", "all", "adapter"] = "none"
    """Which of the checkpoint's files count in the key. Unless none, `run` is also given `checkpoint`.

    With `adapter` all count, and the checkpoint has that of `model.adapters` which the task's part names.
    """
    imports: tuple[str, ...] = ()
    """Modules that `run` imports by a computed name. `package.*` is all of a package."""
    tools: tuple[str, ...] = ()
    """The distributions whose versions count in the key."""
    counts_source: bool = True
    """It is false for a stage that only calls another program, whose version is among its options."""
    describe: str | None = None
    """For load only, `module:function` that gives the model's facts without writing anything."""

    def resolve(self, field: Literal["tasks", "settings"]) -> Any:
        """Import what one of the fields names."""
        try:
            return function(reference := getattr(self, field))
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"stages/{self.name}.{field} is {reference}, which Python cannot find ({error}). "
                "Check the name and PYTHONPATH."
            ) from error


def read_stages(folders: Sequence[Path]) -> dict[str, DeclaredStage]:
    """Return the built-in stages and those in the user's folders, each after those that it reads."""
    stages, own = _built_in(), _declared(folders)
    for name, theirs in own.items():
        if name in stages and stages[name].on_request and not theirs.on_request:
            raise InputError(
                f"Your stages/{name} has the name of a built-in stage. Rename it, or add `on_request: true` "
                "if it is meant to take that stage's place."
            )
    return in_order(dict(sorted((stages | own).items())), first=LOAD)


def settings_owners(stages: dict[str, DeclaredStage]) -> list[DeclaredStage]:
    """Return the stages that have a config section. Ours keep theirs even where they are replaced."""
    every = (*_built_in().values(), *stages.values())
    return list({stage.section or stage.name: stage for stage in every if stage.settings}.values())


@cache
def _built_in() -> dict[str, DeclaredStage]:
    return _declared([files.BUILT_IN])


def _declared(folders: Sequence[Path]) -> dict[str, DeclaredStage]:
    stages = {}
    for name in files.names_in(folders, "stages"):
        path = files.find(folders, f"stages/{name}")
        assert path is not None
        fields = {**files.read(path), "name": name}
        stages[name] = Converter().convert(DeclaredStage, fields, f"stages/{name}")
    return stages
