"""These records hold what was measured. A figure is None where it is not finite, or was not measured."""

import math
from dataclasses import dataclass

from stages.records import Record


@dataclass(frozen=True)
class WorstPassage:
    where: str
    text: str
    tokens: int
    kl: float | None


@dataclass(frozen=True)
class TextFigures(Record):
    """Says how well a program predicts a text. Each `_error` is a standard error."""

    FILE = "text.json"
    FORMAT = 2

    runner: str
    tokens: int
    windows: int
    longest_window: int
    perplexity: float | None
    perplexity_error: float | None
    original_perplexity: float | None = None
    original_perplexity_error: float | None = None
    kl: float | None = None
    kl_error: float | None = None
    top1: float | None = None
    top1_error: float | None = None
    worst_passages: tuple[WorstPassage, ...] = ()


@dataclass(frozen=True)
class Agreement(Record):
    """Says how well a program that embeds, reranks or classifies agrees with the original weights."""

    FILE = "agreement.json"
    FORMAT = 3

    runner: str
    texts: int
    truncated: int
    figures: dict[str, float | None] | None
    """They are in the use's own terms. There are none if any output is not finite."""


@dataclass(frozen=True)
class Score:
    task: str
    metric: str
    filter: str | None
    """The task's name for its way of finding the answer in a generated text, if it has one."""
    value: float | None
    error: float | None
    higher_is_better: bool
    samples: int | None


@dataclass(frozen=True)
class TaskScores(Record):
    FILE = "scores.json"
    FORMAT = 2

    runner: str
    scores: tuple[Score, ...]
    cut_prompts: int
    """How many prompts lost their start, because they did not fit the context."""


def finite(number: object) -> float | None:
    return float(number) if isinstance(number, int | float) and math.isfinite(number) else None
