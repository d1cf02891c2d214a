"""Build a model and validate it."""

import argparse

from pipeline.cli.arguments import add_build_arguments
from pipeline.cli.building import building, report_failures, summarise
from pipeline.cli.console import Console


def add_arguments(group: argparse._ActionsContainer) -> None:
    add_build_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    with building(arguments, console) as (workspace, result):
        summarise(workspace, result, console.say)
        console.document(result.to_json())
        return report_failures(workspace, console)
