"""Build, then write a standalone copy to ship.

A sweep's builds go into one pack, and share their weights. A build that fails validation is not packed.
"""

import argparse
from pathlib import Path

from pipeline.building.recording import probe_of
from pipeline.building.stage_reports import reports_of
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.cli.arguments import add_build_arguments
from pipeline.cli.building import building, report_failures, summarise
from pipeline.cli.console import Console
from pipeline.config.files import BUILT_IN
from pipeline.programs.packing import PackedBuild, check_destination, write_pack
from pipeline.results import EVALUATION

SWEEPS = True


def add_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="Write the pack into this new or empty folder."
    )
    add_build_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    out = arguments.out.expanduser().absolute()
    check_destination(out)
    with building(arguments, console, needs="validate") as (workspace, result):
        summarise(workspace, result, console.aside)
        document = result.to_json()
        if result.ok:
            for fields, path in zip(document["builds"], pack(workspace, out, console), strict=True):
                fields["path"] = path
        console.document({**document, "path": out if result.ok else None})
        return report_failures(workspace, console)


def pack(workspace: Workspace, out: Path, console: Console) -> list[Path]:
    """Pack builds that have all passed, and return the path that opens each."""
    builds = [_packed(workspace, build) for build in workspace.builds]
    paths = write_pack(builds, out, BUILT_IN, console.progress)
    console.say("\n  ".join([f"Packed into {out}", *(str(path) for path in paths if path != out)]))
    return paths


def _packed(workspace: Workspace, build: SweepBuild) -> PackedBuild:
    assert build.provenance is not None
    others = {name: each.provenance for name, each in build.companions.items() if each.provenance}
    probe, swept = probe_of(workspace, build), workspace.swept_overrides(build)
    evaluation = reports_of(workspace, build).get(EVALUATION)
    return PackedBuild(workspace.bundle(build), build.provenance, others, probe, swept, evaluation)
