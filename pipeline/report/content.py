"""These classes hold what a report says, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.results import Build
from stages.lib.runtime.results import Measurement
from stages.lib.targets.sizing import Sizing


@dataclass(frozen=True)
class Bench:
    runner: str
    measurements: list[Measurement]


@dataclass(frozen=True)
class ReportedBuild:
    """One build of a sweep, or the only build."""

    name: str
    """What tells it from the others."""
    settings: dict[str, str | int | None]
    """The target, the precision and the shapes, as far as they became known."""
    build: Build
    memory: tuple[int, int] | None = None
    """The bytes of its weights and of its state, by calculation."""
    bench: Bench | None = None
    size: int | None = None
    """The bytes of its weights as they were exported, or by calculation where a compiler shrinks them."""
    sizing: Sequence[Sizing] = ()
    """Each program's memory and work on its devices, by calculation."""
    is_uncompiled: bool = False
    """Whether it wrote only the inputs of a vendor's compiler, since none was found."""


@dataclass(frozen=True)
class SweepReport:
    command: str
    swept: list[str]
    """The keys that differ between the entries."""
    entries: list[ReportedBuild]
    is_plan: bool = False

    @property
    def ok(self) -> bool:
        return all(entry.build.ok for entry in self.entries)

    @property
    def title(self) -> str:
        models = {entry.build.model for entry in self.entries if entry.build.model}
        subject = f" of {models.pop()}" if len(models) == 1 else ""
        kind = "Benchmark" if self.timed else "Sweep" if self.swept else "Build"
        return f"{'Plan' if self.is_plan else kind}{subject}"

    @property
    def verdict(self) -> str:
        count, failed = len(self.entries), sum(not entry.build.ok for entry in self.entries)
        uncompiled = sum(entry.is_uncompiled for entry in self.entries)
        sweep = f"{count} builds that differ in {' and '.join(self.swept) or 'nothing'}. " * (count > 1)
        if self.is_plan:
            return f"{sweep}This is a plan, so nothing was built.{f' {failed} would fail.' * bool(failed)}"
        if count == 1:
            made = (
                "No QPC was compiled. The build wrote the compiler's inputs."
                if uncompiled
                else "The build succeeded."
            )
            return "The build failed." if failed else made
        ending = f"{failed} failed" if failed else "None failed" if uncompiled else "All succeeded"
        return f"{sweep}{ending}{f', and no QPC was compiled for {uncompiled}' * bool(uncompiled)}."

    @property
    def timed(self) -> list[tuple[ReportedBuild, Measurement]]:
        benches = ((entry, entry.bench) for entry in self.entries if entry.bench)
        return [(entry, measurement) for entry, bench in benches for measurement in bench.measurements]

    @property
    def notes(self) -> list[str]:
        runners = (f"Timed on {entry.bench.runner}." for entry in self.entries if entry.bench)
        return list(
            dict.fromkeys([*runners, *(note for entry in self.entries for note in entry.build.notes)])
        )

    @property
    def failures(self) -> list[tuple[str, str]]:
        return [(entry.name, entry.build.error) for entry in self.entries if entry.build.error]
