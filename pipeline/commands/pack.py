"""Build, then write a standalone copy to ship."""

import argparse
from pathlib import Path

from pipeline.building.recording import probe_of
from pipeline.cli.arguments import add_build_arguments
from pipeline.cli.building import building, report_failures, summarise
from pipeline.cli.console import Console


def add_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add_build_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    from pipeline.programs.packs import check_destination, write_pack

    out = arguments.out.expanduser().absolute()
    check_destination(out)
    with building(arguments, console, needs="validate", single=True) as (workspace, result):
        summarise(workspace, result, console.aside)
        if result.ok:
            (build,) = workspace.builds
            assert build.provenance is not None
            others = {name: each.provenance for name, each in build.companions.items() if each.provenance}
            bundle, probe = workspace.bundle(build), probe_of(workspace, build)
            write_pack(bundle, build.provenance, others, probe, out, console.progress)
            console.say(f"Packed into {out}")
        console.document({**result.to_json(), "path": out if result.ok else None})
        return report_failures(workspace, console)
