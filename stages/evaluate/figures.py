"""These records hold what was measured. A figure is None where it is not finite, or was not measured."""

import math
from dataclasses import dataclass

from stages.records import Record


@dataclass(frozen=True)
class WorstPassage:
    where: str
    """The place in the file at which it starts, such as `line 12`."""
    text: str
    """What it says."""
    tokens: int
    """Its length, of up to 64 tokens."""
    kl: float | None
    """Its mean KL divergence."""


@dataclass(frozen=True)
class TextFigures(Record):
    """Says how well a program predicts a text. Each `_error` is a standard error."""

    FILE = "text.json"
    FORMAT = 2

    runner: str
    """What ran the program."""
    tokens: int
    """The number of tokens that were scored."""
    windows: int
    """The number of windows that the text was cut into."""
    longest_window: int
    """The tokens in the longest of them."""
    perplexity: float | None
    """The exponential of the program's mean loss per token. Lower is better."""
    perplexity_error: float | None
    """Its standard error."""
    original_perplexity: float | None = None
    """The same for transformers, with the checkpoint's own weights in float32."""
    original_perplexity_error: float | None = None
    """Its standard error."""
    kl: float | None = None
    """The mean KL divergence of the program's predictions from the original's, in nats per token."""
    kl_error: float | None = None
    """Its standard error."""
    top1: float | None = None
    """The share of tokens at which both have the same likeliest token."""
    top1_error: float | None = None
    """Its standard error."""
    worst_passages: tuple[WorstPassage, ...] = ()
    """The five passages with the largest KL. A very short one counts for less."""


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
    """The task's name."""
    metric: str
    """What is measured, such as `acc`."""
    filter: str | None
    """The task's name for its way of finding the answer in a generated text, if it has one."""
    value: float | None
    """The score."""
    error: float | None
    """Its standard error."""
    higher_is_better: bool
    """Whether a higher score is a better one."""
    samples: int | None
    """The number of samples that it rests on."""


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
