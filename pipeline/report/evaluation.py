"""Turns a build's evaluation into rows, for the terminal and for every format of report."""

from typing import Any

from pipeline.results import Build
from stages.evaluate.report import AGREEMENT_TITLES, score_name, with_error

TEXT_COLUMNS = ["Perplexity", "Original's", "KL, nats per token", "Same top token", "Tokens", "Ran on"]
SCORE_COLUMNS = ["Task and metric", "Score", "Samples"]
AGREEMENT_COLUMNS = ["Agreement with the original weights", "Value", "Texts"]
PASSAGE_COLUMNS = ["Where", "KL", "Text"]
FIGURES = ("perplexity", "original_perplexity", "kl", "top1")
NEGLIGIBLE_KL = 1e-6
"""Rounding in float32 stays below this, so such a passage has not suffered."""


def text_rows(build: Build) -> list[list[str]]:
    """Return one row, or none if the build was not measured on a text."""
    if not (found := build.evaluation or {}).get("tokens"):
        return []
    forms = zip(FIGURES, (".4g", ".4g", ".3g", ".1%"), strict=True)
    # Without the original weights, only the perplexity is measured.
    measured = FIGURES if found["top1"] is not None else FIGURES[:1]
    figures = [
        with_error(found[name], found[f"{name}_error"], form) if name in measured else "not measured"
        for name, form in forms
    ]
    return [[*figures, f"{found['tokens']:,}", found["runner"]]]


def agreement_rows(build: Build) -> list[list[str]]:
    """Return a row for each figure of a build that embeds, reranks or classifies."""
    found = build.evaluation or {}
    return [
        [AGREEMENT_TITLES[name].capitalize(), with_error(figure, None, ".5g"), f"{found['texts']:,}"]
        for name, figure in (found.get("figures") or {}).items()
    ]


def score_rows(build: Build) -> list[list[str]]:
    return [
        [score_name(score), with_error(score["value"], score["error"]), str(score["samples"] or "")]
        for score in scores(build)
    ]


def passage_rows(build: Build) -> list[list[str]]:
    """A passage is quoted with escapes, so that it takes one line and cannot steer a terminal."""
    return [
        [passage["where"], with_error(passage["kl"], None, ".3g"), repr(passage["text"])]
        for passage in (build.evaluation or {}).get("worst_passages", ())
        if passage["kl"] is None or passage["kl"] > NEGLIGIBLE_KL
    ]


def scores(build: Build) -> list[dict[str, Any]]:
    return list((build.evaluation or {}).get("tasks", ()))


def cells(build: Build) -> dict[str, Any]:
    """Return the bare figures, by the names of a spreadsheet's columns."""
    if (found := build.evaluation) is None:
        return {}
    row = {name: found.get(name) for name in ("ok", "tokens")}
    row |= {key: found.get(key) for name in FIGURES for key in (name, f"{name}_error")}
    row |= found.get("figures") or {}
    for score in scores(build):
        name = "_".join(filter(None, [score["task"], score["metric"], score["filter"]]))
        row |= {name: score["value"], f"{name}_error": score["error"]}
    return {f"evaluation_{name}": value for name, value in row.items()}
