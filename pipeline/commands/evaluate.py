"""Measure accuracy on `evaluate.data` or `evaluate.tasks`.

It builds the model if need be, or opens `--program`.
"""

import argparse
from dataclasses import replace

from pipeline.building.outcomes import result_of
from pipeline.building.recording import stored_program
from pipeline.building.stage_reports import VALIDATE
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.cli.building import building, heading, report_failures, summarise
from pipeline.cli.console import Console, table
from pipeline.cli.opening import add_program_arguments, open_stored
from pipeline.cli.reporting import (
    add_prompt_argument,
    add_report_argument,
    check_prompts,
    write_program_reports,
    write_reports,
)
from pipeline.engine.nodes import Node
from pipeline.report import evaluation
from pipeline.results import EVALUATION, Build, Result, exit_status
from stages.errors import InputError, ValidationError
from stages.evaluate.settings import EvaluateSettings

SWEEPS = True


def add_arguments(group: argparse._ActionsContainer) -> None:
    add_report_argument(group)
    add_prompt_argument(group)
    add_program_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    check_prompts(arguments)
    if arguments.program:
        return _run_given(arguments, console)
    with building(arguments, console, needs="evaluate", admit=_admit) as (workspace, _):
        # With until=evaluate no validation has run, and an earlier one may have failed.
        for build in (build for build in workspace.alive if not build.nodes_of(VALIDATE)):
            with workspace.failing(build):
                open_stored(
                    stored_program(workspace, build), build.request.run_options, arguments, console
                ).close()
        result = result_of(workspace)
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


def _run_given(arguments: argparse.Namespace, console: Console) -> int:
    from pipeline.cli.given_program import given_program
    from stages.evaluate.options import RunsOn
    from stages.evaluate.standalone import evaluate

    with given_program(arguments, console, evaluate=EvaluateSettings) as given:
        _require_work(settings := given.sections["evaluate"])
        if not given.stored.use.generates:
            raise InputError(
                "Only a model that generates can be evaluated without its original weights, and this one's "
                f"use is {given.stored.use_name!r}. Name the model in place of --program."
            )
        with open_stored(given.stored, given.run_options, arguments, console) as program:
            card, done = given.card, replace(given.as_build(), notes=list(program.notes))
        narrow = given.target.narrow_floats(())
        simulates = narrow is not None and narrow.is_simulated and card is None
        device = RunsOn(given.stored.bundle.main_spec.target, card, simulates, given.run_options)
        try:
            report = evaluate(given.stored.bundle, device, settings, console.progress)
        except ValidationError as error:
            report, done = error.report or {}, replace(done, failure=error)
        done = replace(done, reports={EVALUATION: report})
        for note in done.notes:
            console.aside(f"Note: {note}")
        console.say("\n".join([given.heading, *_tables(done)]))
        write_program_reports(arguments, console, given, done)
    console.document(Result([done]).to_json())
    if done.error:
        console.error(done.error)
    return exit_status([done.failure])


def _admit(workspace: Workspace, build: SweepBuild, missing: list[Node]) -> None:
    _require_work(build.request.section("evaluate", EvaluateSettings))


def _require_work(settings: EvaluateSettings) -> None:
    if not settings.is_asked_for:
        raise InputError("There is nothing to evaluate on. Give evaluate.data=FILE or evaluate.tasks=[NAME].")


def _tables(done: Build) -> list[str]:
    tables = [
        table(list(zip(evaluation.TEXT_COLUMNS, row, strict=True))) for row in evaluation.text_rows(done)
    ]
    if rows := evaluation.agreement_rows(done):
        tables.append(table([evaluation.AGREEMENT_COLUMNS, *rows]))
    if rows := evaluation.score_rows(done):
        tables.append(table([evaluation.SCORE_COLUMNS, *rows]))
    if rows := evaluation.passage_rows(done):
        tables += ["The passages that suffered most:", table([evaluation.PASSAGE_COLUMNS, *rows])]
    return tables
