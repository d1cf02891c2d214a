"""The HTML report is one page that loads nothing and runs nothing."""

import math
import os
from importlib import resources

import jinja2

from pipeline.figures import Loss
from pipeline.report import drawing
from pipeline.report.content import ReportedBuild, SweepReport
from pipeline.report.plots import plots, shortened
from pipeline.report.scatter import scatters
from pipeline.report.tables import tables
from pipeline.units import figure


def render(report: SweepReport) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((resources.files(__package__) / "page.html").read_text("utf-8"))
    parts = {"report": report, "plots": plots(report), "scatters": scatters(report), "tables": tables(report)}
    return (
        template.render(parts, answers=_answers(report), drawing=drawing, figure=figure, shortened=shortened)
        + "\n"
    )


def _answers(report: SweepReport) -> list[tuple[str, list[tuple[ReportedBuild, str, str]]]]:
    """Return each prompt's answers, the least loss first. Each is cut where it parts from that first one."""
    entries = sorted((entry for entry in report.entries if entry.answers), key=_loss)
    return [
        (prompt, [(entry, *_parted(entry.answers[at], entries[0].answers[at])) for entry in entries])
        for at, prompt in enumerate(report.prompts if entries else ())
    ]


def _loss(entry: ReportedBuild) -> float:
    return loss.kl if (loss := Loss.of(entry.build)) else math.inf


def _parted(answer: str, first: str) -> tuple[str, str]:
    shared = os.path.commonprefix([answer, first])  # noqa: RUF071 (texts, not paths)
    length = len(answer) if answer == first else max(shared.rfind(" "), shared.rfind("\n")) + 1
    return answer[:length], answer[length:]
