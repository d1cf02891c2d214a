"""A report's tables are plain text, which each format escapes in its own way."""

from typing import Any

from pipeline.figures import Loss, Speed
from pipeline.report import evaluation
from pipeline.report.content import ReportedBuild, SweepReport, Table
from pipeline.report.sizing import MEMORY_COLUMNS, UNKNOWN, WORK_COLUMNS, memory_rows, work_rows
from pipeline.results import EVALUATION, Step
from pipeline.units import figure, format_milliseconds
from stages.evaluate.report import with_error
from stages.lib.runtime.results import Measurement, Spread
from stages.lib.sizes import format_size
from stages.lib.targets.sizing import devices_and_cards

METRICS = {
    "ttft_s": "TTFT, s",
    "decode_tokens_per_s": "Decode, tokens/s",
    "total_tokens_per_s": "Total, tokens/s",
    "e2e_s": "End to end, s",
}
FIGURE_COLUMNS = ["Weights", "KL", "TTFT", "Tokens/s"]
SPEED_COLUMNS = ["Prompt + new tokens", *METRICS.values(), "Guesses accepted"]


def tables(report: SweepReport) -> list[Table]:
    every = (
        _speed(report),
        _comparison(report),
        _accuracy(report),
        _agreement(report),
        _scores(report),
        _passages(report),
        _stages(report),
        _validation(report),
        _gaps(report),
        _others(report),
        _memory(report),
        _cards(report),
        _devices(report),
        _work(report),
    )
    return [table for table in every if table.rows]


def speed_row(measurement: Measurement) -> list[str]:
    rows = f", {measurement.rows} at once" if measurement.rows > 1 else ""
    work = f"{measurement.prompt_tokens} + {measurement.new_tokens}{rows}"
    guesses = f"{measurement.accepted_tokens} of {measurement.draft_tokens}"
    return [work, *(_spread(measurement.metrics[name]) for name in METRICS), guesses]


def figure_cells(size: int, largest: int, loss: Loss | None, speed: Speed | None) -> list[str]:
    kl = with_error(loss.kl, loss.error, ".3g") if loss else ""
    timings = [format_milliseconds(speed.ttft_s), figure(speed.tokens_per_s)] if speed else ["", ""]
    return [format_size(size, largest), kl, *timings]


def _spread(spread: Spread) -> str:
    extremes = f" ({figure(spread.min)} to {figure(spread.max)})" if spread.min < spread.max else ""
    return figure(spread.median) + extremes


def _speed(report: SweepReport) -> Table:
    repeats = max((measurement.repeats for _, measurement in report.timed), default=0)
    return Table(
        "Speed",
        f"The median of {repeats} runs, with the least and the most. TTFT is the time to the first token. "
        "The decode rate counts the time after it, and the total rate all the time.",
        ["Build", *SPEED_COLUMNS],
        [[entry.name, *speed_row(measurement)] for entry, measurement in report.timed],
    )


def _comparison(report: SweepReport) -> Table:
    """The plots' figures, where neither `bench` nor `choose` has a table of them."""
    shown = [] if report.choice or report.timed else report.entries
    return Table(
        "Size, loss and speed",
        "KL divergence is the loss against the original weights. TTFT is the time to the first token.",
        ["Build", *FIGURE_COLUMNS],
        [
            [
                entry.name,
                *figure_cells(entry.size or 0, report.largest_size, Loss.of(entry.build), entry.speed),
            ]
            for entry in shown
            if entry.speed
        ],
    )


def _accuracy(report: SweepReport) -> Table:
    return Table(
        "Accuracy on your text",
        "Perplexity (lower is better) tells how well a build predicts the text. KL divergence and agreement "
        "on the likeliest token compare it with the original weights. Each has its standard error.",
        ["Build", "Weights", *evaluation.TEXT_COLUMNS],
        [
            [entry.name, format_size(entry.size or 0, report.largest_size), *row]
            for entry in report.entries
            for row in evaluation.text_rows(entry.build)
        ],
    )


def _agreement(report: SweepReport) -> Table:
    return Table(
        "Agreement on your texts",
        "How far each build's vectors, rankings or labels are those of the original weights. 1 is the best.",
        ["Build", *evaluation.AGREEMENT_COLUMNS],
        [[entry.name, *row] for entry in report.entries for row in evaluation.agreement_rows(entry.build)],
    )


def _scores(report: SweepReport) -> Table:
    return Table(
        "Task scores",
        "From lm-evaluation-harness, with the standard error where it gives one.",
        ["Build", *evaluation.SCORE_COLUMNS],
        [[entry.name, *row] for entry in report.entries for row in evaluation.score_rows(entry.build)],
    )


def _passages(report: SweepReport) -> Table:
    return Table(
        "Passages that suffered most",
        "Where each build's predictions are furthest from those of the original weights.",
        ["Build", *evaluation.PASSAGE_COLUMNS],
        [[entry.name, *row] for entry in report.entries for row in evaluation.passage_rows(entry.build)],
        is_private=True,
    )


def _stages(report: SweepReport) -> Table:
    steps = [{step.label: step for step in entry.build.stages} for entry in report.entries]
    labels = list(dict.fromkeys(label for own in sorted(steps, key=len, reverse=True) for label in own))
    return Table(
        "Stages",
        "Built: the work was done in this run. Cached: it had been done before, or for a build above. "
        "Fetched: it came from the remote cache.",
        ["Build", *labels],
        [
            [entry.name, *(_step(own[label], entry) if label in own else "" for label in labels)]
            for entry, own in zip(report.entries, steps, strict=True)
            if labels
        ],
    )


def _step(step: Step, entry: ReportedBuild) -> str:
    text = step.status if step.status in ("cached", "skipped") else f"{step.status} ({step.seconds:.1f} s)"
    return text + ", inputs only" * (entry.is_uncompiled and step.stage == "compile")


def _validation(report: SweepReport) -> Table:
    return Table(
        "Validation",
        "The logit error tells whether the program computes what transformers does with the same weights. "
        "KL divergence (lower is better) and agreement on the likeliest token tell what the precision cost.",
        ["Build", "Verdict", "Logit error", "KL, nats per token", "Same top token", "Ran on"],
        [_verdict(entry, entry.build.validation) for entry in report.entries if entry.build.validation],
    )


def _verdict(entry: ReportedBuild, found: dict[str, Any]) -> list[str]:
    def limited(name: str, limit: str) -> str:
        return "" if found.get(name) is None else f"{found[name]:.2g} (limit {found[limit]:.2g})"

    error = (
        ""
        if found.get("kl_error") is None
        else f", ± {found['kl_error']:.1g} over {found['kl_tokens']} tokens"
    )
    return [
        entry.name,
        "passed" + ", with a warning" * bool(found.get("warnings")) if found["ok"] else "failed",
        limited("max_error", "tolerance"),
        limited("kl", "max_kl") + error + ", estimated" * bool(found.get("kl_is_estimate")),
        "" if found.get("top1") is None else f"{found['top1']:.1%}",
        found.get("runner", ""),
    ]


def _gaps(report: SweepReport) -> Table:
    gaps: dict[str, list[str]] = {}
    for entry in report.entries:
        for gap in (entry.build.validation or {}).get("not_covered", ()):
            gaps.setdefault(gap, []).append(entry.name)
    return Table(
        "Not validated",
        "What these builds allow, and validation did not try.",
        ["Case", "Builds"],
        [
            [gap, "all" if len(names) == len(report.entries) else "; ".join(names)]
            for gap, names in gaps.items()
        ],
    )


def _others(report: SweepReport) -> Table:
    return Table(
        "Other stages",
        "What further stages report of these builds.",
        ["Build", "Report", "Summary"],
        [
            [entry.name, name, str(found["summary"])]
            for entry in report.entries
            for name, found in entry.build.reports.items()
            if "summary" in found and name != EVALUATION
        ],
    )


def _memory(report: SweepReport) -> Table:
    return Table(
        "Memory",
        "Calculated from the model's sizes, without activations. State is what the program keeps of earlier "
        "tokens; it grows with ctx_len and the batch.",
        ["Build", "Weights", "State", "Together"],
        [
            [
                entry.name,
                *(format_size(size, report.largest_size) for size in (*entry.memory, sum(entry.memory))),
            ]
            for entry in report.entries
            if entry.memory
        ],
    )


def _cards(report: SweepReport) -> Table:
    rows = []
    for entry in report.entries:
        if entry.sizing:
            own = entry.settings
            figures = (
                own["ctx_len"],
                own["full_batch_size"] or own["batch_size"],
                *devices_and_cards(entry.sizing),
            )
            rows.append([entry.name, *(str(each or UNKNOWN) for each in figures)])
    return Table(
        "Cards",
        "What all of a build's programs take together, with each on devices of its own.",
        ["Build", "Context", "Sequences at once", "Devices", "Cards"],
        rows,
    )


def _devices(report: SweepReport) -> Table:
    return Table(
        "Memory of each device",
        "Calculated, not measured. Activations are those of the largest step in a layer.",
        ["Build", *MEMORY_COLUMNS],
        [
            [entry.name, *row]
            for entry in report.entries
            for each in entry.sizing
            for row in memory_rows(each)
        ],
    )


def _work(report: SweepReport) -> Table:
    sized = [(entry, sizing) for entry in report.entries for sizing in entry.sizing]
    return Table(
        "Work and ceilings",
        "Calculated, not measured, for one run with a full context. The ceiling is what the devices' "
        "arithmetic and memory bandwidth allow, from a full context to an empty one. A program is slower.",
        ["Build", *WORK_COLUMNS],
        [[entry.name, *row] for entry, sizing in sized for row in work_rows(sizing)],
    )
