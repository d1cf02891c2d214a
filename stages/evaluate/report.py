"""Holds the figures against their budgets, and gives the report that joins a build's result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from stages.errors import InputError, ValidationError
from stages.evaluate.figures import Agreement, Score, TaskScores, TextFigures
from stages.evaluate.settings import SHARES, Budgets
from stages.spelling import hint

FORMAT = 2
MOST_SCORES_IN_SUMMARY = 6
AGREEMENT_TITLES = {
    "cosine": "mean cosine",
    "least_cosine": "least cosine",
    "neighbours": "overlap of nearest neighbours",
    "top1": "share with the same top result",
    "order": "share of pairs in the same order",
}


def judge(
    text: TextFigures | None, tasks: TaskScores | None, budgets: Budgets, remedy: str
) -> dict[str, Any]:
    """Return the report, or raise a `ValidationError` that carries it."""
    scores = tasks.scores if tasks else ()
    failures = [*(_text_failures(text, budgets) if text else ()), *_task_failures(scores, budgets)]
    measured = text or tasks
    assert measured is not None
    parts = [_describe(text)] if text else []
    parts += [
        f"{score_name(vars(score))} {with_error(score.value, score.error)}"
        for score in scores[:MOST_SCORES_IN_SUMMARY]
    ]
    if more := scores[MOST_SCORES_IN_SUMMARY:]:
        parts.append(f"{len(more)} more scores")
    if tasks and tasks.cut_prompts:
        parts.append(f"{tasks.cut_prompts} prompts were cut to fit ctx_len")
    report = {
        "format": FORMAT,
        "ok": not failures,
        "summary": "; ".join([*parts, f"on {measured.runner}"]),
        **(asdict(text) if text else dict.fromkeys(field.name for field in fields(TextFigures))),
        "runner": measured.runner,
        "worst_passages": [asdict(passage) for passage in text.worst_passages] if text else [],
        "tasks": [asdict(score) for score in scores],
        "cut_prompts": tasks.cut_prompts if tasks else 0,
        "budgets": asdict(budgets),
    }
    return _unless_failed(report, failures, remedy)


def judge_agreement(found: Agreement, budgets: Budgets, remedy: str) -> dict[str, Any]:
    """Do as `judge` does, for a program that gives one row for each text."""
    figures = found.figures or {}
    failures = ["The program gives NaN or infinity on these texts."] if found.figures is None else []
    for key, name in SHARES.items():
        if (budget := getattr(budgets, key)) is None or found.figures is None:
            continue
        if name not in figures:
            raise InputError(f"evaluate.data has too few texts to compare for evaluate.{key}. Give more.")
        if (figure := figures[name]) is None or figure < budget:
            shown = with_error(figure, None, ".6g")
            failures.append(
                f"The {AGREEMENT_TITLES[name]} is {shown}, which misses evaluate.{key}={budget:g}."
            )
    parts = [f"{AGREEMENT_TITLES[name]} {with_error(each, None, '.5g')}" for name, each in figures.items()]
    summary = ", ".join([*parts, f"over {found.texts:,} texts, of which {found.truncated:,} were cut"])
    report = {"format": FORMAT, "ok": not failures, "summary": f"{summary}; on {found.runner}"}
    return _unless_failed(report | asdict(found) | {"budgets": asdict(budgets)}, failures, remedy)


def _unless_failed(report: dict[str, Any], failures: Sequence[str], remedy: str) -> dict[str, Any]:
    if failures:
        raise ValidationError(f"{' '.join(failures)} {remedy}, or ease the budget.", report)
    return report


def with_error(value: float | None, error: float | None, form: str = ".4g") -> str:
    """Return a figure and its standard error, as people read them."""
    if value is None:
        return "not finite"
    shown = [
        _rounded(value, form),
        *([] if error is None else [_rounded(error, form if "%" in form else ".2g")]),
    ]
    return " ± ".join(shown)


def _rounded(number: float, form: str) -> str:
    """Round as the format says, but write 120 and not 1.2e+02."""
    return f"{number:{form}}" if "%" in form else f"{float(f'{number:{form}}'):g}"


def score_name(score: Mapping[str, Any]) -> str:
    """Return what tells a score from the others, given its fields."""
    return f"{score['task']} {score['metric']}" + (f" ({score['filter']})" if score["filter"] else "")


def _describe(text: TextFigures) -> str:
    perplexity = f"perplexity {with_error(text.perplexity, text.perplexity_error)}"
    if text.top1 is None:
        return f"{perplexity}, over {text.tokens:,} tokens"
    return (
        f"{perplexity} (original {with_error(text.original_perplexity, None)}), "
        f"KL {with_error(text.kl, text.kl_error, '.3g')}, "
        f"top-1 {with_error(text.top1, text.top1_error, '.1%')}, over {text.tokens:,} tokens"
    )


def _text_failures(text: TextFigures, budgets: Budgets) -> Iterator[str]:
    if text.perplexity is None:
        yield "The program gives NaN or infinity on this text."
        return
    for name, value, key in (
        ("perplexity", text.perplexity, "max_perplexity"),
        ("KL divergence", text.kl, "max_kl"),
        ("top-1 agreement", text.top1, "min_top1"),
    ):
        if (budget := getattr(budgets, key)) is None:
            continue
        if value is None or (value > budget if key.startswith("max") else value < budget):
            yield f"The {name} is {with_error(value, None)}, which misses evaluate.{key}={budget:g}."


def _task_failures(scores: Sequence[Score], budgets: Budgets) -> Iterator[str]:
    for task, metrics in budgets.min_scores.items():
        for metric, least in metrics.items():
            key = f"evaluate.min_scores.{task}.{metric}"
            if not (named := [score for score in scores if (score.task, score.metric) == (task, metric)]):
                known = dict.fromkeys(f"{score.task}.{score.metric}" for score in scores)
                raise InputError(f"{key} names no score. {hint(f'{task}.{metric}', known)}")
            for score in named:
                if not score.higher_is_better:
                    raise InputError(f"{key} is a floor, but a lower {metric} is better. Remove that budget.")
                if score.value is None or score.value < least:
                    value = with_error(score.value, None)
                    yield f"{score_name(vars(score))} is {value}, which misses {key}={least:g}."
