"""A stage that declares `report` adds its artifact's report.json to each build's result."""

import json
from typing import Any

from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.config.stages import REPORT
from stages.errors import ValidationError
from stages.records import decode

VALIDATE, VALIDATION = "validate", "validation"
"""The names of the stage that judges a program, and of its report."""


def reports_of(workspace: Workspace, build: SweepBuild) -> dict[str, dict[str, Any]]:
    """Return each report by its name. A stage that failed gives the report that its error carries."""
    reports: dict[str, dict[str, Any]] = {}
    for node in build.nodes:
        name, outcome = build.stages[node.stage.name].report, workspace.outcome(node)
        name = VALIDATION if node.stage.name == VALIDATE else name  # A user may declare that stage anew.
        if name is None or name in reports:
            continue
        if isinstance(outcome.failure, ValidationError) and outcome.failure.report:
            reports[name] = outcome.failure.report
        elif outcome.artifact and REPORT in outcome.artifact.files:
            try:
                reports[name] = decode(
                    dict[str, Any], json.loads((workspace.folder(node) / REPORT).read_bytes())
                )
            except ValueError as error:
                reports[name] = {"ok": False, "summary": f"{REPORT} is not a JSON object ({error})"}
    return reports
