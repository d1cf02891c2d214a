"""Takes and keeps measured figures, each beside its peer's and its target."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import TypeVar

RESULTS = Path(__file__).with_name(".results")
T = TypeVar("T")


@dataclass(frozen=True)
class Figure:
    work: str
    unit: str
    ours: Sequence[float]
    peer: str = ""
    theirs: Sequence[float] = ()
    at_most: float | None = None
    at_least: float | None = None
    """A target bounds the ratio to the peer, or without one the figure itself."""

    @property
    def score(self) -> float:
        return median(self.ours) / (median(self.theirs) if self.theirs else 1)

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.score <= self.at_most
        return None if self.at_least is None else self.score >= self.at_least

    def cells(self) -> list[str]:
        sign = "x" if self.theirs else f" {self.unit}"
        bounds = {"at most": self.at_most, "at least": self.at_least}
        return [
            self.work,
            self._spread(self.ours),
            f"{self.peer}: {self._spread(self.theirs)}" if self.theirs else "",
            f"{self.score:.2f}x" if self.theirs else "",
            "".join(f"{words} {bound:.3g}{sign}" for words, bound in bounds.items() if bound is not None),
            {True: "met", False: "**missed**", None: ""}[self.met],
        ]

    def _spread(self, values: Sequence[float]) -> str:
        spread = f" ({_short(min(values))} to {_short(max(values))})" if len(values) > 1 else ""
        return f"{_short(median(values))} {self.unit}{spread}"


def _short(value: float) -> str:
    return f"{value:.3g}" if value < 999 else f"{value:.0f}"


def interleave(contenders: Mapping[str, Callable[[], T]], repeats: int) -> dict[str, list[T]]:
    """Measure the contenders in turns, so that a machine whose speed drifts is unfair to none."""
    samples: dict[str, list[T]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            samples[name].append(measure())
    return samples


def run_suite(*benchmarks: Callable[[], Iterable[Figure]]) -> None:
    """Run the benchmarks named on the command line, or all, and keep each one's figures for the page."""
    RESULTS.mkdir(exist_ok=True)
    for benchmark in benchmarks:
        if benchmark.__name__ in (sys.argv[1:] or [benchmark.__name__]):
            figures = []
            for figure in benchmark():
                print(" | ".join(figure.cells()), flush=True)
                figures.append(asdict(figure))
            if figures:
                (RESULTS / f"{benchmark.__name__}.json").write_text(json.dumps(figures))


def kept_figures(name: str) -> list[Figure]:
    path = RESULTS / f"{name}.json"
    return [Figure(**fields) for fields in json.loads(path.read_text())] if path.exists() else []
