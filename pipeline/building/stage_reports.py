"""A stage that declares `report` adds its artifact's report.json to each build's result."""

import json
from typing import Any

from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.config.stages import REPORT
from pipeline.engine.nodes import Node
from stages.errors import ValidationError
from stages.records import decode

VALIDATE, VALIDATION = "validate", "validation"
"""The names of the stage that judges a program, and of its report."""
ADAPTER_VALIDATE = "adapter_validate"
"""This judges the program that has the adapters attached. Its report is the base's, with theirs added."""


def reports_of(workspace: Workspace, build: SweepBuild) -> dict[str, dict[str, Any]]:
    """Return each report by its name. A stage that failed gives the report that its error carries."""
    reports: dict[str, dict[str, Any]] = {}
    for node in build.nodes:
        name = build.stages[node.stage.name].report
        name = VALIDATION if node.stage.name == VALIDATE else name  # A user may declare that stage anew.
        is_wanted = name not in reports or node.stage.name == ADAPTER_VALIDATE
        if name and is_wanted and (report := report_of(workspace, node)) is not None:
            reports[name] = report
    return reports


def report_of(workspace: Workspace, node: Node) -> dict[str, Any] | None:
    outcome = workspace.outcome(node)
    if isinstance(outcome.failure, ValidationError) and outcome.failure.report:
        return outcome.failure.report
    if not (outcome.artifact and REPORT in outcome.artifact.files):
        return None
    try:
        return decode(dict[str, Any], json.loads((workspace.folder(node) / REPORT).read_bytes()))
    except ValueError as error:
        return {"ok": False, "summary": f"{REPORT} is not a JSON object ({error})"}
