"""A report's plots have a group of bars for each value of the swept key, which need not be a number."""

import math
import re
from dataclasses import dataclass

from pipeline.report.content import SweepReport
from pipeline.units import figure
from stages.lib.runtime.results import Spread
from stages.lib.sizes import size_unit

PROMPTS = ["short prompt", "prompt that fills the context"]
MOST_TICKS = 5


@dataclass(frozen=True)
class Plot:
    title: str
    explanation: str
    series: list[str]
    groups: list[tuple[str, list[Spread]]]
    """A build's name, and a value for each series."""
    palette: str = "speed"

    @property
    def ticks(self) -> list[float]:
        return ticks_to(max(value.max for _, values in self.groups for value in values))

    @property
    def summary(self) -> str:
        """This describes the plot for those who cannot see it."""
        medians = (
            f"{name}: {' and '.join(figure(v.median) for v in values)}" for name, values in self.groups
        )
        return f"{self.title}, for {' and '.join(self.series)}. {'; '.join(medians)}."


def plots(report: SweepReport) -> list[Plot]:
    every = (
        _memory(report),
        _speed(report, "ttft_s", "Time to first token, s", "The wait for an answer. Lower is better."),
        _speed(
            report, "decode_tokens_per_s", "Decode speed, tokens/s", "How fast it comes. Higher is better."
        ),
    )
    return [plot for plot in every if plot.groups]


def ticks_to(largest: float) -> list[float]:
    """Return round numbers from 0 to the largest value or just past it."""
    largest = largest or 1
    power = 10 ** math.floor(math.log10(largest / MOST_TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * MOST_TICKS >= largest)
    return [step * count for count in range(math.ceil(largest / step) + 1)]


def shortened(name: str) -> str:
    """Keep the end of a long value, such as a path, since that tells most."""
    return re.sub(r"=\S{2,}(\S{24})", "=\N{HORIZONTAL ELLIPSIS}\\1", name)


def _memory(report: SweepReport) -> Plot:
    sized = [(entry.name, entry.memory) for entry in report.entries if entry.memory]
    unit, scale = size_unit(report.largest_size)
    groups = [
        (name, [Spread(*[size / scale] * 3) for size in (weights, weights + state)])
        for name, (weights, state) in sized
    ]
    explanation = "Calculated, not measured. Lower is better."
    return Plot(f"Memory, {unit}", explanation, ["weights", "weights and a full context"], groups, "memory")


def _speed(report: SweepReport, metric: str, title: str, explanation: str) -> Plot:
    groups = [
        (entry.name, [measurement.metrics[metric] for measurement in entry.bench.measurements])
        for entry in report.entries
        if entry.bench
    ]
    return Plot(title, explanation, PROMPTS, groups)
