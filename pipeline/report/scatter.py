"""The plots of accuracy against size have a point for each build that was evaluated."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from pipeline.report.content import ReportedBuild, SweepReport
from pipeline.report.evaluation import scores
from pipeline.report.plots import ticks_to
from stages.evaluate.report import score_name

MOST_PLOTS = 6
"""A group of tasks can have hundreds of scores. The table has them all."""


@dataclass(frozen=True)
class Point:
    number: int
    """The build's place in the sweep, which labels the point."""
    name: str
    size: float
    value: float
    error: float


@dataclass(frozen=True)
class Scatter:
    title: str
    explanation: str
    unit: str
    points: list[Point] = field(default_factory=list)

    @property
    def size_ticks(self) -> list[float]:
        return ticks_to(max(point.size for point in self.points))

    @property
    def value_ticks(self) -> list[float]:
        return ticks_to(max(point.value + point.error for point in self.points))

    @property
    def summary(self) -> str:
        """This describes the plot for those who cannot see it."""
        return f"{self.title}. {'; '.join(map(self.describe, self.points))}."

    def describe(self, point: Point) -> str:
        return f"{point.name}: {point.value:.3g} at {point.size:.4g} {self.unit}"


def scatters(report: SweepReport) -> list[Scatter]:
    large = any((entry.size or 0) >= 2**31 for entry in report.entries)
    unit, scale = ("GiB", 2**30) if large else ("MiB", 2**20)
    plots: dict[str, Scatter] = {}
    for number, entry in enumerate(report.entries, 1):
        for name, higher_is_better, value, error in _figures(entry):
            if entry.size and value is not None and value >= 0:  # The axis starts at 0.
                explanation = f"{'Higher' if higher_is_better else 'Lower'} is better."
                plot = plots.setdefault(name, Scatter(f"{name} against size", explanation, unit))
                plot.points.append(Point(number, entry.name, entry.size / scale, value, error or 0))
    return list(plots.values())[:MOST_PLOTS]


def _figures(entry: ReportedBuild) -> Iterator[tuple[str, bool, float | None, float | None]]:
    found = entry.build.evaluation or {}
    yield "KL divergence", False, found.get("kl"), found.get("kl_error")
    yield "Perplexity", False, found.get("perplexity"), found.get("perplexity_error")
    for score in scores(entry.build):
        yield score_name(score), score["higher_is_better"], score["value"], score["error"]
