"""The Markdown report suits a CI job's summary. Others read that, so it quotes none of a user's text."""

import html
import re
import textwrap

from pipeline.report.content import SweepReport, Table
from pipeline.report.tables import tables

MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")
"""An underscore inside a word is not markup, so names such as ctx_len stay readable."""


def render(report: SweepReport) -> str:
    blocks = [f"## {_text(report.title)}", *map(_text, report.verdict.splitlines()), _code(report.command)]
    if report.notes:
        blocks.append("\n".join(f"- {_text(note)}" for note in report.notes))
    for name, error in report.failures:
        blocks += [f"### {_text(name)} failed", _code(error)]
    for table in [*([report.choice.table] if report.choice else []), *tables(report)]:
        if not table.is_private:
            blocks += [f"### {table.title}", table.explanation, _table(table)]
    return "\n\n".join(blocks) + "\n"


def _table(table: Table) -> str:
    rows = [table.columns, ["---"] * len(table.columns), *table.rows]
    return "\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows)


def _text(text: str) -> str:
    return html.escape(MARKUP.sub(r"\\\g<0>", " ".join(text.split())), quote=False)


def _code(text: str) -> str:
    """The block is indented, because text cannot end such a block as it can a fenced one."""
    return textwrap.indent(text, "    ")
