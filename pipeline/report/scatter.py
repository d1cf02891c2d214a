"""The plots of loss against size and speed have a labelled point for each build."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pipeline.config.limits import Figure
from pipeline.figures import Loss
from pipeline.report.content import ReportedBuild, SweepReport
from pipeline.report.drawing import Point, Rule, Scatter
from pipeline.report.evaluation import scores
from pipeline.report.plots import shortened
from stages.evaluate.report import score_name
from stages.lib.sizes import size_unit

MOST_PLOTS = 8
"""A group of tasks can have hundreds of scores. The table has them all."""


@dataclass(frozen=True)
class _Measure:
    """What one axis shows."""

    name: str
    axis: str
    higher_is_better: bool = False
    figure: Figure | None = None
    """The name by which a limit bounds it."""
    scale: float = 1
    original: float | None = None
    """Its value for the original weights."""


_LITERALS = ("true", "false", "null")
_KL = _Measure("KL divergence", "KL divergence, nats per token", figure="kl", original=0)


def scatters(report: SweepReport) -> list[Scatter]:
    if len(report.entries) == 1 and not (report.choice or report.entries[0].build.evaluation):
        return []
    plots: dict[tuple[str, str], tuple[_Measure, _Measure, list[Point]]] = {}
    for entry in report.entries:
        for up, value, error in _accuracies(entry):
            for across, position in _costs(entry, report):
                if value is not None and (up is _KL or across.figure == "size"):
                    point = Point(entry.name, _label(entry), position / across.scale, value, error or 0)
                    *_, points = plots.setdefault((up.name, across.name), (up, across, []))
                    points.append(replace(point, is_best=entry.is_best))
    return [_scatter(report, *plot) for plot in plots.values()][:MOST_PLOTS]


def _accuracies(entry: ReportedBuild) -> Iterator[tuple[_Measure, float | None, float | None]]:
    if loss := Loss.of(entry.build):
        yield _KL, loss.kl, loss.error
    found = entry.build.evaluation or {}
    perplexity = _Measure("Perplexity", "Perplexity", original=found.get("original_perplexity"))
    # Its standard error is the text's, which all builds share. Drawn, it would hide how they differ.
    yield perplexity, found.get("perplexity"), None
    for score in scores(entry.build):
        name = score_name(score)
        yield _Measure(name, name, score["higher_is_better"]), score["value"], score["error"]


def _costs(entry: ReportedBuild, report: SweepReport) -> Iterator[tuple[_Measure, float]]:
    if entry.size:
        unit, scale = size_unit(report.largest_size)
        yield _Measure("size", f"Size of the weights, {unit}", False, "size", scale), entry.size
    if speed := entry.speed:
        how = "" if speed.runner else ", calculated"
        yield _Measure("speed", f"Decode, tokens/s{how}", True, "tokens_per_s"), speed.tokens_per_s
        if report.choice and any(limit.figure == "ttft_s" for limit in report.choice.limits):
            yield _Measure("TTFT", f"Time to first token, ms{how}", False, "ttft_s", 1e-3), speed.ttft_s


def _label(entry: ReportedBuild) -> str:
    """Leave out the keys whose values are words, since those say enough."""
    if entry.outcome:  # A candidate's name is no override.
        return entry.name
    pairs = (word.partition("=") for word in shortened(entry.name).split())
    words = (
        value if value[:1].isalpha() and value not in _LITERALS else key.rpartition(".")[2] + sign + value
        for key, sign, value in pairs
    )
    return " ".join(words)


def _scatter(report: SweepReport, up: _Measure, across: _Measure, points: list[Point]) -> Scatter:
    rules = [] if up.original is None else [Rule("original", up.original, is_upright=False)]
    for limit in report.choice.limits if report.choice else ():
        for measure in (each for each in (up, across) if each.figure == limit.figure):
            label = limit.override.removeprefix("choose.")
            rules.append(
                Rule(
                    label,
                    limit.bound / measure.scale,
                    measure is across,
                    "below" if measure.higher_is_better else "above",
                )
            )
    corner = f"{'top' if up.higher_is_better else 'bottom'} {'right' if across.higher_is_better else 'left'}"
    title = f"{up.name} against {across.name}"
    return Scatter(title, f"Nearer the {corner} is better.", across.axis, up.axis, points, rules)
