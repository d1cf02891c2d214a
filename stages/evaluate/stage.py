"""The last step of evaluating applies the budgets, so that a new budget measures nothing again."""

import json
from pathlib import Path

from stages.evaluate.figures import Agreement, TaskScores, TextFigures
from stages.evaluate.options import JudgeOptions
from stages.evaluate.report import judge, judge_agreement
from stages.progress import Progress


def run(
    out: Path,
    options: JudgeOptions,
    progress: Progress,
    *,
    data: Path | None = None,
    harness: Path | None = None,
    agreement: Path | None = None,
) -> None:
    """Write the report into `out`, or raise a `ValidationError` that carries it."""
    if agreement:
        report = judge_agreement(Agreement.read(agreement), options.budgets, options.remedy)
    else:
        text, tasks = TextFigures.read(data) if data else None, TaskScores.read(harness) if harness else None
        report = judge(text, tasks, options.budgets, options.remedy)
    (out / "report.json").write_text(json.dumps(report, indent=1))
