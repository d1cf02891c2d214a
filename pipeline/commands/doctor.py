"""Check that this machine can compile and run programs for a device, and write a bug report.

Without overrides, it checks every built-in target. The exit status is 1 if a check fails.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from pipeline.cli.bug_report import write_bug_report
from pipeline.cli.console import Console
from pipeline.config.composition import Composer
from stages.errors import InputError
from stages.lib.request import Request
from stages.lib.targets import target_names
from stages.lib.targets.checks import Check

DEFAULT_REPORT = Path("pipeline-doctor.json")


def add_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--out", type=Path, default=DEFAULT_REPORT, metavar="FILE", help="Write the bug report to this file."
    )


def run(arguments: argparse.Namespace, console: Console) -> int:
    path = arguments.out.expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--out {arguments.out} must name a file in a folder that exists.")
    found = {request.target_name: _examine(request, console) for request in _requests(arguments)}
    failed = [check for checks in found.values() for check in checks if check.status == "failed"]
    if failed:
        first = failed[0]
        console.say(f"\nThe first of {len(failed)} that failed is {first.name!r}. {first.remedy}")
    else:
        console.say("\nNo check failed." if any(found.values()) else "This target needs no checks.")
    report = write_bug_report(path, found)
    console.say(f"Wrote {path}. It holds versions and these findings, and no secret.")
    console.document({"ok": not failed, "checks": report["checks"], "path": path})
    return int(bool(failed))


def _requests(arguments: argparse.Namespace) -> list[Request]:
    """Return the request that the user describes, or else one for each built-in target."""
    composer = Composer(arguments.config_dir, arguments.config_name)
    is_described = arguments.overrides or arguments.config_name
    described = [arguments.overrides] if is_described else [[f"hw={name}"] for name in target_names()]
    return list(map(composer.request_for, described))


def _examine(request: Request, console: Console) -> list[Check]:
    """Print each check as it ends, since a compiler may take minutes over them all."""
    checks: list[Check] = []
    with TemporaryDirectory() as scratch:
        for check in request.target.checks(request.target_settings, Path(scratch)):
            if not checks:
                console.say(f"hw={request.target_name}")
            checks.append(check)
            console.say(f"  {check.status:<8} {check.name}. {check.finding}")
            if check.remedy:
                console.say(f"  {'':<8} {check.remedy}")
    return checks
