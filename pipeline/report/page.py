"""The HTML report is one page that loads nothing and runs nothing."""

from importlib import resources

import jinja2

from pipeline.report.content import SweepReport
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
    return template.render(parts, figure=figure, shortened=shortened) + "\n"
