"""--program names a pack or a program's folder, which runs with no cache, config or network."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.cli.console import Console
from pipeline.programs.finding import StoredProgram, find_program
from pipeline.results import Build
from stages.errors import InputError
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import ModelFacts
from stages.lib.parts import Speculation
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.protocol import Target

_BUILDING_FLAGS = ("multirun", "force", "check", "locked", "config_dir", "config_name")


@dataclass(frozen=True)
class _Speculation:
    method: Speculation | None = None


@dataclass
class _Reopening:
    """The keys of a build that a program takes again when it is opened. The sizes need a resizable one."""

    ctx_len: int | None = None
    full_batch_size: int | None = None
    speculation: _Speculation = _Speculation()


@dataclass(frozen=True)
class GivenProgram:
    """A stored program, with what the overrides say about running it."""

    path: Path
    stored: StoredProgram
    overrides: list[str]
    target: Target[Any, Any]
    sections: dict[str, Any]
    """The config's `hw` section, and any other that the command takes."""
    reopening: _Reopening

    @property
    def spec(self) -> ProgramSpec:
        """The spec of the language program, with the sizes that it is opened with."""
        return self.stored.bundle.main_spec.resized(self.run_options.ctx_len, self.run_options.slots)

    @property
    def name(self) -> str:
        """The checkpoint's name, or the folder's where that is not on record."""
        provenance = self.stored.provenance
        return provenance.for_shipping().checkpoint.id if provenance else self.path.name

    @property
    def heading(self) -> str:
        spec = self.spec
        shapes = [f"{name} {value}" for name, value in vars(spec.shapes).items() if value]
        return ", ".join([f"{self.name}: {spec.precision} for {spec.target}", *shapes])

    @property
    def run_options(self) -> RunOptions:
        options = self.target.run_options(self.sections["hw"])
        given = self.reopening
        return replace(
            options, ctx_len=given.ctx_len, slots=given.full_batch_size, speculation=given.speculation.method
        )

    @property
    def card(self) -> str | None:
        """The card and driver that would run the program here. None means the host."""
        is_compiled = all(part.binary.is_dir() for part in self.stored.bundle.programs.values())
        return self.target.card(self.sections["hw"], ()) if is_compiled else None

    def as_build(self) -> Build:
        """Return the result of a build that had no stage to run."""
        bundle, provenance = self.stored.bundle, self.stored.provenance
        return Build(
            overrides=self.overrides,
            model=self.name,
            validation=provenance.verdict.report if provenance and provenance.verdict else None,
            notes=[*ModelFacts.read(bundle.model).notes, *self.stored.warnings],
            provenance=asdict(provenance) if provenance else None,
        )


@contextmanager
def given_program(arguments: argparse.Namespace, console: Console, **schemas: type) -> Iterator[GivenProgram]:
    """Check the program, and keep it from gc until the block ends. `schemas` are further config sections."""
    for name in _BUILDING_FLAGS:
        if getattr(arguments, name):
            raise InputError(f"--{name.replace('_', '-')} is for a build, and --program builds nothing.")
    path = arguments.program.expanduser().resolve()
    with ExitStack() as locks:
        stored = find_program(path, locks, console.progress)
        target = stored.target
        overrides, sections, reopening = _read_overrides(arguments.overrides, target, schemas)
        yield GivenProgram(path, stored, overrides, target, sections, reopening)


def _read_overrides(
    overrides: list[str], target: Target[Any, Any], schemas: dict[str, type]
) -> tuple[list[str], dict[str, Any], _Reopening]:
    """Return the overrides that apply, and what they give. Refuse any that would need a build."""
    if not overrides and not schemas:
        return [], {"hw": target.settings()}, _Reopening()
    from pipeline.config.conversion import Converter, leaves
    from pipeline.config.overrides import apply_setting, expand, is_for_machine

    used = [override for override in overrides if not is_for_machine(override)]
    (settings,) = expand(used, multirun=False, presets=lambda group: [])
    converter = Converter(texts={setting.key: setting.text for setting in settings})
    tree: dict[str, Any] = {}
    again = dict(leaves(_Reopening))
    running = {*vars(target.run_options(target.settings()))}
    for setting in settings:
        section, *rest = setting.key.split(".")
        if (
            section not in schemas
            and setting.key not in again
            and not (section == "hw" and rest and rest[-1] in running)
        ):
            keys = [f"hw.{name}" for name in vars(target.settings()) if name in running]
            raise InputError(
                f"--program runs what is already built, so it cannot take {setting.key}. "
                f"It takes {', '.join([*keys, *again, *(f'{name}.*' for name in schemas)])}."
            )
        apply_setting(setting, tree)
    kinds = {"hw": target.settings, **schemas}
    sections = {name: converter.convert(kind, tree.get(name), name) for name, kind in kinds.items()}
    return (
        used,
        sections,
        converter.convert(_Reopening, {name: tree.get(name) for name in vars(_Reopening())}),
    )
