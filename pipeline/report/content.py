"""These classes hold what a report says, whatever its format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.config.limits import Limit
from pipeline.figures import Speed
from pipeline.results import Build, named_notes
from stages.lib.runtime.results import Measurement
from stages.lib.targets.sizing import Sizing

BEST = "best"


@dataclass(frozen=True)
class Table:
    title: str
    explanation: str
    columns: list[str]
    rows: list[list[str]]
    is_private: bool = False
    """Whether it quotes a user's text."""


@dataclass(frozen=True)
class Choice:
    """What `choose` found."""

    model: str
    ok: bool
    verdict: str
    overrides: str | None
    """Those of the best build, as they are typed."""
    limits: Sequence[Limit]
    table: Table
    notes: list[str]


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
    speed: Speed | None = None
    answers: Sequence[str] = ()
    """Its answer to each of the report's prompts, if it was run."""
    outcome: str | None = None
    """What `choose` made of it."""

    @property
    def is_best(self) -> bool:
        return self.outcome == BEST

    @property
    def notes(self) -> list[str]:
        if self.bench:
            return [f"Timed on {self.bench.runner}.", *self.build.notes]
        return [self.speed.method, *self.build.notes] if self.speed else self.build.notes


@dataclass(frozen=True)
class SweepReport:
    command: str
    swept: list[str]
    """The keys that differ between the entries."""
    entries: list[ReportedBuild]
    is_plan: bool = False
    prompts: Sequence[str] = ()
    choice: Choice | None = None

    @property
    def ok(self) -> bool:
        return self.choice.ok if self.choice else all(entry.build.ok for entry in self.entries)

    @property
    def title(self) -> str:
        if self.choice:
            return f"Choosing a build of {self.choice.model}"
        models = {entry.build.model for entry in self.entries if entry.build.model}
        subject = f" of {models.pop()}" if len(models) == 1 else ""
        kind = "Benchmark" if self.timed else "Sweep" if self.swept else "Build"
        return f"{'Plan' if self.is_plan else kind}{subject}"

    @property
    def verdict(self) -> str:
        if self.choice:
            return self.choice.verdict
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
    def largest_size(self) -> int:
        """This sets the unit of all sizes in the report."""
        return max((max(each.size or 0, sum(each.memory or ())) for each in self.entries), default=0)

    @property
    def timed(self) -> list[tuple[ReportedBuild, Measurement]]:
        benches = ((entry, entry.bench) for entry in self.entries if entry.bench)
        return [(entry, measurement) for entry, bench in benches for measurement in bench.measurements]

    @property
    def notes(self) -> list[str]:
        own = named_notes((entry.name, replace(entry.build, notes=entry.notes)) for entry in self.entries)
        return list(dict.fromkeys([*(self.choice.notes if self.choice else ()), *own]))

    @property
    def failures(self) -> list[tuple[str, str]]:
        return [(entry.name, entry.build.error) for entry in self.entries if entry.build.error]
