"""A stage declares what it reads and where its artifacts lie. The files in conf/stages/ have these fields."""

import graphlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from stages.errors import InputError
from stages.spelling import hint


@dataclass(frozen=True)
class Input:
    stage: str
    """The stage whose folder `run` gets."""
    files: tuple[str, ...] = ()
    """The only files, folders/ and prefixes* that count in the key. By default the whole artifact counts."""
    otherwise: tuple[str, ...] = ()
    """The parts to take, in order, if that stage has none named like the reader's own."""
    all_parts: bool = False
    """Whether `run` gets a mapping from every part to its folder."""
    optional: bool = False
    """Whether `run` is called without this input where that stage has no task."""
    of_companions: bool = False
    """Whether `run` gets, in place of this build's own, a folder of that stage from each companion build."""


@dataclass(frozen=True)
class Stage:
    name: str
    """The stage's name, which is that of its file."""
    run: str
    """`module:function`, which is called as `run(out, options, progress, **inputs)`."""
    inputs: dict[str, Input] = field(default_factory=dict)
    """For each keyword of `run`, the input that it gets."""
    folder: str | dict[str, str] = "_stages/{stage}"
    """The artifact's path, before `-<digest>`. It is one pattern, or one for each part, and may hold
    `{stage}`, `{architecture}`, `{family}` and `{wrapper}`."""
    inside: str | None = None
    """The input whose folder holds this stage's."""
    needs: tuple[str, ...] = ()
    """The inputs that the artifact is of no use without. They count in its digest, and gc keeps them."""
    extends: tuple[str, ...] = ()
    """The inputs whose files, of the task's own part, are linked into `out` before `run` adds to them."""
    standalone_with: str | None = None
    """An artifact that has this file is of use without the folder that holds it."""
    reproducible: bool = True
    """Whether one recipe always gives the same bytes, which `--check` then tests."""
    pinned: bool | None = None
    """Whether a lock file holds the stage to the bytes that it wrote. By default, if it is reproducible."""
    private: bool | None = None
    """Whether its artifacts may hold a user's text, and so stay off the remote.

    By default they do if the task has `files` of the user's, or reads an artifact that is private.
    """
    step_of: str | None = None
    """The stage that this one is an inner step of. The two are reported and forced as one."""
    completes: str | None = None
    """The stage whose work this one finishes, so that `until` never stops between the two."""

    @property
    def shown_as(self) -> str:
        return self.step_of or self.name

    @property
    def is_pinned(self) -> bool:
        return self.reproducible if self.pinned is None else self.pinned


AnyStage = TypeVar("AnyStage", bound=Stage)


def in_order(stages: Mapping[str, AnyStage], first: str) -> dict[str, AnyStage]:
    """Check the stages, and return them so that each follows `first` and those that it reads."""
    for stage in stages.values():
        _check(stage, stages)
    sorter = graphlib.TopologicalSorter({name: _reads(stage, first) for name, stage in stages.items()})
    try:
        return {name: stages[name] for name in sorter.static_order()}
    except graphlib.CycleError as error:
        raise InputError(
            f"The stages {' -> '.join(error.args[1])} read each other. Break the loop."
        ) from error


def up_to(stages: dict[str, AnyStage], last: str | None) -> dict[str, AnyStage]:
    """Return the stage that is named and all that it needs, of stages that are in order."""
    if last is None:
        return stages
    if last not in (shown := shown_names(stages)):
        raise InputError(f"until cannot be {last!r}. {hint(last, shown)}")
    wanted = _with_inputs(stages, {last})
    wanted = _with_inputs(stages, wanted | {name for name in stages if stages[name].completes in wanted})
    return {name: stage for name, stage in stages.items() if name in wanted}


def _with_inputs(stages: Mapping[str, Stage], names: set[str]) -> set[str]:
    wanted, first = set(names), next(iter(stages))
    for stage in reversed([*stages.values()]):
        if stage.name in wanted:
            wanted.update(_reads(stage, first))
    return wanted


def shown_names(stages: Mapping[str, Stage]) -> list[str]:
    """Return the names that users know, which leave out inner steps."""
    return [name for name, stage in stages.items() if stage.step_of is None]


def function(reference: str) -> Any:
    return pkgutil.resolve_name(reference)


def _reads(stage: Stage, first: str) -> list[str]:
    return (
        []
        if stage.name == first
        else [first, *(each.stage for each in stage.inputs.values() if not each.of_companions)]
    )


def _check(stage: Stage, stages: Mapping[str, Stage]) -> None:
    where = f"stages/{stage.name}"
    for name in filter(
        None, [stage.step_of, stage.completes, *(each.stage for each in stage.inputs.values())]
    ):
        if name not in stages:
            raise InputError(f"{where} names the stage {name!r}. {hint(name, stages)}")
    for name in filter(None, [stage.inside, *stage.needs, *stage.extends]):
        if name not in stage.inputs:
            raise InputError(f"{where} has {name!r} where an input belongs. {hint(name, stage.inputs)}")
    for pattern in stage.folder.values() if isinstance(stage.folder, dict) else [stage.folder]:
        if pattern.count("/") != (0 if stage.inside else 1) or pattern.startswith((".", "/")):
            raise InputError(f"{where}.folder must be NAME with `inside`, and SECTION/NAME without.")
