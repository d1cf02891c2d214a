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


@dataclass(frozen=True)
class SweepReport:
    command: str
    swept: list[str]
    """The keys that differ between the entries."""
    entries: list[ReportedBuild]

    @property
    def ok(self) -> bool:
        return all(entry.build.ok for entry in self.entries)

    @property
    def title(self) -> str:
        models = {entry.build.model for entry in self.entries if entry.build.model}
        subject = f" of {models.pop()}" if len(models) == 1 else ""
        return f"{'Benchmark' if self.timed else 'Sweep' if self.swept else 'Build'}{subject}"

    @property
    def verdict(self) -> str:
        count, failed = len(self.entries), sum(not entry.build.ok for entry in self.entries)
        if count == 1:
            return "The build failed." if failed else "The build succeeded."
        ending = f"{failed} failed" if failed else "All succeeded"
        return f"{count} builds that differ in {' and '.join(self.swept) or 'nothing'}. {ending}."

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
