"""Lays a scatter plot out: its axes, its lines, and a place for each label that covers nothing else."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

from pipeline.report.plots import ticks_to

WIDTH, HEIGHT = 380, 290
LEFT, RIGHT, TOP, BOTTOM = 46, 364, 26, 246
CHARACTER, LINE = 7.1, 14
"""About the room that a label's text takes. The page runs no script that could measure it."""
Scale = Literal["linear", "log", "square-root"]
_SCALES: dict[Scale, Callable[[float], float]] = {"linear": float, "log": math.log, "square-root": math.sqrt}
WIDE = 4
"""Values that span more than this factor would crowd together on a linear axis."""
MARGIN = 1.2
FAR = 3
"""A limit that is this many times beyond every point is left out, since it would crowd them together."""


@dataclass(frozen=True)
class Point:
    name: str
    label: str
    across: float
    up: float
    error: float
    is_best: bool = False


@dataclass(frozen=True)
class Rule:
    """A line through the plot, at a limit or at the original's value."""

    label: str
    value: float
    is_upright: bool
    excludes: Literal["above", "below"] | None = None
    """The values that a limit rules out, which are shaded."""


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    width: float
    height: float

    def meets(self, other: "Box") -> bool:
        is_across = self.x < other.x + other.width and other.x < self.x + self.width
        return is_across and self.y < other.y + other.height and other.y < self.y + self.height


@dataclass(frozen=True)
class Label:
    text: str
    box: Box
    is_apart: bool = False
    """Whether it is so far from its point that a line must join them."""


@dataclass(frozen=True)
class Axis:
    """Puts the values from `low` to `high` at the places from `start` to `stop`."""

    low: float
    high: float
    start: float
    stop: float
    scale: Scale = "linear"

    @classmethod
    def over(cls, values: Sequence[float], start: float, stop: float, scale: Scale) -> Self:
        low, high = min(values), max(values)
        if scale != "linear":
            return cls(low / MARGIN, high * MARGIN, start, stop, scale)
        room = max(high - low, abs(high) / 10) / 10 or 1
        return cls(max(low - room, min(low, 0)), high + room, start, stop)

    @property
    def ticks(self) -> list[float]:
        if self.scale == "linear":
            step = ticks_to(self.high - self.low)[1]
            return [step * n for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        top = math.ceil(math.log10(self.high))
        rounds = (factor * 10.0**power for power in range(top, top - 9, -1) for factor in (5, 3, 2, 1))
        ticks = [] if self.low else [0.0]
        for value in (each for each in rounds if self.low <= each <= self.high):
            if all(abs(self.at(value) - self.at(other)) >= 2 * LINE for other in ticks):
                ticks.append(value)
        return sorted(ticks)

    @property
    def remark(self) -> str:
        return "" if self.scale == "linear" else f" ({self.scale} scale)"

    def at(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        low, high, value = map(_SCALES[self.scale], (self.low, self.high, value))
        return round(self.start + (self.stop - self.start) * (value - low) / (high - low), 1)


@dataclass(frozen=True)
class Scatter:
    title: str
    explanation: str
    across_title: str
    up_title: str
    points: list[Point]
    all_rules: list[Rule]

    @cached_property
    def rules(self) -> list[Rule]:
        def is_near(rule: Rule) -> bool:
            return rule.value <= FAR * max(
                each.across if rule.is_upright else each.up for each in self.points
            )

        return [rule for rule in self.all_rules if not rule.excludes or is_near(rule)]

    @cached_property
    def across(self) -> Axis:
        values = [point.across for point in self.points] + [r.value for r in self.rules if r.is_upright]
        return Axis.over(values, LEFT, RIGHT, "log" if max(values) > WIDE * min(values) else "linear")

    @cached_property
    def up(self) -> Axis:
        ends = [point.up + point.error for point in self.points]
        ends += [max(point.up - point.error, min(point.up, 0)) for point in self.points]
        ends += [rule.value for rule in self.rules if not rule.is_upright]
        # Unlike a logarithm, a square root has a place for the original's loss, which is 0.
        is_wide = min(ends) == 0 and any(0 < WIDE * each < max(ends) for each in ends)
        return Axis.over(ends, BOTTOM, TOP, "square-root" if is_wide else "linear")

    def line(self, rule: Rule) -> Box:
        if rule.is_upright:
            return Box(self.across.at(rule.value), TOP, 0, BOTTOM - TOP)
        return Box(LEFT, self.up.at(rule.value), RIGHT - LEFT, 0)

    def shade(self, rule: Rule) -> Box:
        line, is_above = self.line(rule), rule.excludes == "above"
        if rule.is_upright:
            left, right = (line.x, RIGHT) if is_above else (LEFT, line.x)
            return Box(left, TOP, right - left, line.height)
        top, bottom = (TOP, line.y) if is_above else (line.y, BOTTOM)
        return Box(LEFT, top, line.width, bottom - top)

    @cached_property
    def labels(self) -> dict[Point | Rule, Label]:
        """A point whose name finds no room gets its number, and `legend` gives the name."""
        taken = [box for point in self.points for box in self._marks(point)]
        taken += map(self.line, self.rules)
        labels: dict[Point | Rule, Label] = {}

        def place(owner: Point | Rule, places: list[Label]) -> None:
            free = (x for x in places if _is_inside(x.box) and not any(map(x.box.meets, taken)))
            labels[owner] = next(free, places[-1])
            taken.append(labels[owner].box)

        for rule in self.rules:
            place(rule, list(self._along(rule)))
        for number, point in sorted(enumerate(self.points, 1), key=lambda each: not each[1].is_best):
            numbered = list(self._around(point, str(number)))
            place(point, [*self._around(point, point.label), *numbered, numbered[0]])
        return labels

    @property
    def legend(self) -> list[tuple[str, str]]:
        texts = ((self.labels[point].text, point) for point in self.points)
        return [(text, point.name) for text, point in texts if text != point.label]

    @property
    def summary(self) -> str:
        """This describes the plot for those who cannot see it."""
        return f"{self.title}. {'; '.join(map(self.describe, self.points))}."

    def describe(self, point: Point) -> str:
        return f"{point.name}: {point.up:.3g} at {point.across:.4g} ({self.across_title})"

    def _marks(self, point: Point) -> list[Box]:
        x, y = self.across.at(point.across), self.up.at(point.up)
        top, bottom = self.up.at(point.up + point.error), self.up.at(point.up - point.error)
        return [Box(x - 5, y - 5, 10, 10), Box(x - 1, top, 2, bottom - top)]

    def _along(self, rule: Rule) -> Iterator[Label]:
        line, width = self.line(rule), CHARACTER * len(rule.label)
        corners: list[tuple[float, float]]
        if rule.is_upright:
            corners = [(x, y) for y in (TOP + 2, BOTTOM - 2 * LINE) for x in (line.x + 7, line.x - 7 - width)]
        else:
            starts = (LEFT + 4, RIGHT - 4 - width, (LEFT + RIGHT - width) / 2)
            corners = [(x, y) for y in (line.y - LINE - 1, line.y + 1) for x in starts]
        return (Label(rule.label, Box(x, y, width, LINE)) for x, y in corners)

    def _around(self, point: Point, text: str) -> Iterator[Label]:
        """Yield places beside the point, and then ever further above and below it."""
        x, y = self.across.at(point.across), self.up.at(point.up)
        width = CHARACTER * len(text) * (1.1 if point.is_best else 1)
        for rise in (0, 9, -9, 24, -24, 38, -38, 52, -52):
            gap = 16 if (is_apart := abs(rise) > LINE) else 8
            for left in (x + gap, x - gap - width):
                yield Label(text, Box(left, y - rise - LINE / 2, width, LINE), is_apart)


def _is_inside(box: Box) -> bool:
    return LEFT <= box.x <= WIDTH - box.width and TOP - LINE / 2 <= box.y <= BOTTOM - box.height
