"""Build if need be, then measure accuracy on evaluate.data=FILE or evaluate.tasks=[NAME,...]."""

import argparse

from pipeline.cli.arguments import add_build_arguments
from pipeline.cli.building import building, heading, report_failures, summarise
from pipeline.cli.console import Console, table
from pipeline.cli.reporting import add_report_argument, write_reports
from pipeline.engine.nodes import Node
from pipeline.report import evaluation
from pipeline.results import EVALUATION, Build
from pipeline.workspace import SweepBuild, Workspace
from stages.errors import InputError
from stages.evaluate.settings import EvaluateSettings


def add_arguments(group: argparse._ActionsContainer) -> None:
    add_report_argument(group)
    add_build_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    with building(arguments, console, needs="evaluate", admit=_admit) as (workspace, result):
        summarise(workspace, result, console.aside)
        for build, done in zip(workspace.builds, result.builds, strict=True):
            if done.evaluation:
                console.say("\n".join([heading(workspace, build), *_tables(done)]))
        write_reports(arguments, console, workspace, result)
        document = result.to_json()
        for each in document["builds"]:
            each.setdefault(EVALUATION, None)
        console.document(document)
        return report_failures(workspace, console)


def _admit(workspace: Workspace, build: SweepBuild, missing: list[Node]) -> None:
    if not build.request.section("evaluate", EvaluateSettings).is_asked_for:
        raise InputError("There is nothing to evaluate on. Give evaluate.data=FILE or evaluate.tasks=[NAME].")


def _tables(done: Build) -> list[str]:
    tables = [
        table(list(zip(evaluation.TEXT_COLUMNS, row, strict=True))) for row in evaluation.text_rows(done)
    ]
    if rows := evaluation.score_rows(done):
        tables.append(table([evaluation.SCORE_COLUMNS, *rows]))
    if rows := evaluation.passage_rows(done):
        tables += ["The passages that suffered most:", table([evaluation.PASSAGE_COLUMNS, *rows])]
    return tables
