"""Puts a search's outcome into words, for the terminal, for `--json` and for the report."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from pipeline.choosing.search import MISSES, Candidate, Search
from pipeline.config.limits import Figure, Limit
from pipeline.config.overrides import is_for_machine
from pipeline.engine.cache.remote_files import redact
from pipeline.report.content import BEST, Table
from pipeline.report.tables import FIGURE_COLUMNS, figure_cells
from pipeline.units import figure, format_milliseconds
from stages.lib.sizes import format_size


def candidates_table(search: Search) -> Table:
    largest = max(candidate.size for candidate in search.candidates)
    rows = [
        [each.name, *figure_cells(each.size, largest, each.loss, each.speed), outcome(search, each)]
        for each in search.candidates
    ]
    explanation = (
        "KL divergence is the loss against the original weights, in nats per token, with its standard error. "
        "TTFT is the time to the first token. The size of a candidate that was not built is calculated."
    )
    columns = zip(["Candidate", *FIGURE_COLUMNS, "Outcome"], *rows, strict=True)
    header, *filled = map(list, zip(*(column for column in columns if any(column[1:])), strict=True))
    return Table("Candidates", explanation, header, filled)


def outcome(search: Search, candidate: Candidate) -> str:
    if not candidate.is_tried:
        return f"not built: {'refused' if candidate.error else search.ruled_out(candidate)}"
    if candidate.error:
        return "failed"
    if candidate is search.best:
        return BEST
    return ", ".join(MISSES[limit.figure] for limit in search.missed(candidate)) or "within the limits"


def why_best(search: Search) -> str:
    best, *others = search.ranking
    rule = "is the smallest" if search.wants_smallest else "loses least"
    lines = [f"The best is {best.name}. It {rule} within {_listed(search.limits)}, {with_figures(best)}."]
    lines += [f"The next best that was built is {each.name}, {with_figures(each)}." for each in others[:1]]
    return "\n".join(lines)


def why_none(search: Search) -> str:
    """Say which limits cannot be met, or that they contradict each other, and what comes nearest to each."""
    if failed := [each for each in search.candidates if each.error and not search.missed(each)]:
        opening = f"Every candidate that might meet {_listed(search.limits)} failed or was refused."
        return "\n  ".join([opening, *(f"{each.name}: {each.error}" for each in failed)])
    pairs = nearest(search)
    opening = "The limits contradict each other: each can be met, but no candidate meets them all."
    if unmet := [limit for limit, candidate in pairs if limit in search.missed(candidate)]:
        opening = f"No candidate meets {_listed(unmet, 'or')}."
    lines = (
        f"{limit.override}: {'the nearest is' if limit in unmet else 'met by'} {candidate.name}, "
        f"{with_figures(candidate, [each.figure for each in search.limits])}"
        for limit, candidate in pairs
    )
    return "\n  ".join([f"{opening} Ease a limit, or take a smaller model.", *lines])


def nearest(search: Search) -> list[tuple[Limit, Candidate]]:
    return [(limit, candidate) for limit in search.limits if (candidate := search.nearest(limit))]


def methods(search: Search) -> Iterator[str]:
    """Say how the figures were taken."""
    if loss := next((each.loss for each in search.tried if each.loss), None):
        yield f"KL was measured over {loss.tokens:,} tokens of {loss.text}, on {loss.runner}."
    if speed := next((each.speed for each in search.candidates if each.speed), None):
        yield speed.method
        if speed.runner and any(limit.figure not in ("size", "kl") for limit in search.limits):
            yield "Timings are remembered. If the machine was busy, `--retime` takes them again."


def overrides_of(candidate: Candidate) -> list[str]:
    """Return the overrides that build it on any machine."""
    return [redact(override) for override in candidate.overrides if not is_for_machine(override)]


def document(search: Search) -> dict[str, Any]:
    best = search.best
    return {
        "limits": {limit.figure: limit.bound for limit in search.limits},
        "winner": best and {**_fields(search, best), "why": why_best(search)},
        "nearest": [] if best else list(dict.fromkeys(each.name for _, each in nearest(search))),
        "candidates": [_fields(search, candidate) for candidate in search.candidates],
    }


def _fields(search: Search, candidate: Candidate) -> dict[str, Any]:
    return {
        "name": candidate.name,
        "overrides": overrides_of(candidate),
        "tried": candidate.is_tried,
        "outcome": outcome(search, candidate),
        "size": candidate.size,
        "loss": candidate.loss and asdict(candidate.loss),
        "speed": candidate.speed and asdict(candidate.speed),
        "error": candidate.error,
    }


def with_figures(candidate: Candidate, figures: Iterable[Figure] = ("kl", "size")) -> str:
    phrases = {
        "size": lambda value: f"{format_size(value)} of weights",
        "kl": lambda value: f"KL {value:.3g}",
        "ttft_s": lambda value: f"TTFT {format_milliseconds(value)}",
        "tokens_per_s": lambda value: f"{figure(value)} tokens/s",
    }
    *rest, last = (phrases[name](value) for name in figures if (value := candidate.figure(name)) is not None)
    return f"with {', '.join(rest)} and {last}" if rest else f"with {last}"


def _listed(limits: Iterable[Limit], word: str = "and") -> str:
    return f" {word} ".join(limit.override for limit in limits)
