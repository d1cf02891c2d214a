"""Build a model and validate it."""

import argparse

from pipeline.cli.arguments import add_build_arguments
from pipeline.cli.building import building, report_failures, summarise
from pipeline.cli.console import Console
from pipeline.cli.reporting import add_prompt_argument, add_report_argument, check_prompts, write_reports

SWEEPS = True


def add_arguments(group: argparse._ActionsContainer) -> None:
    add_report_argument(group)
    add_prompt_argument(group)
    add_build_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    check_prompts(arguments)
    with building(arguments, console) as (workspace, result):
        summarise(workspace, result, console.say)
        write_reports(arguments, console, workspace, result)
        console.document(result.to_json())
        return report_failures(workspace, console)
