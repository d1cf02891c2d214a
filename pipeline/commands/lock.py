"""Build, then write a lock file, from which `--locked` builds exactly the same."""

import argparse

from pipeline.building.lockfile import Lockfile
from pipeline.cli.arguments import add_build_arguments
from pipeline.cli.building import building, report_failures, summarise
from pipeline.cli.console import Console

SWEEPS = True


def add_arguments(group: argparse._ActionsContainer) -> None:
    add_build_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    path = arguments.lock_file
    with building(arguments, console) as (workspace, result):
        summarise(workspace, result, console.say)
        if result.ok:
            Lockfile.of(workspace, path).write()
            console.say(f"Wrote {path}")
        console.document({**result.to_json(), "path": path.absolute() if result.ok else None})
        return report_failures(workspace, console)
