"""Writes the page of QEfficient's keywords, from the tables by which `translate` works."""

from stages.lib.targets.ai100.qefficient.keywords import LACKING, ROWS
from tests.support.reference.markdown import blocks, code, table

OPENING = """# Coming from QEfficient

These are the keywords of `compile(...)` and of its `qaic_config`, in QEfficient at commit `ebf55e8`.
[`translate`](commands.md#translate) prints our overrides for a call's keywords."""


def page() -> str:
    return blocks(
        OPENING,
        table(("QEfficient's keyword", "Here"), ((code(*row.keywords), row.here) for row in ROWS)),
        "## What we lack",
        table(("QEfficient's keyword", "Why"), ((code(*gap.keywords), gap.reason) for gap in LACKING)),
    )
