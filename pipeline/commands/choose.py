"""Find the best build within limits on size, loss and speed.

The limits are the keys under `choose`. The best build is the one that loses least within them. If
`choose.max_kl` is the only limit, it is the smallest within that. The candidates are the target's precisions,
calibrated sizes and the target's own options, and a key that you give is the same in all of them. If none
meets the limits, the exit status is 1.
"""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cli.arguments import add_lock_file_argument
from pipeline.cli.building import invocation
from pipeline.cli.console import Console, table
from pipeline.cli.reporting import (
    add_prompt_argument,
    add_report_argument,
    check_prompts,
    write_choice_reports,
)
from pipeline.results import named_notes

if TYPE_CHECKING:
    from pipeline.choosing.search import Search
    from pipeline.choosing.trials import Trial, Trials


def add_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    text = "Pack the best build into this new or empty folder, and write its lock file."
    add("--out", type=Path, metavar="DIR", help=text)
    add_lock_file_argument(group)
    add(
        "--exhaustive", action="store_true", help="Build every candidate, also those that cannot be the best."
    )
    add(
        "--retime",
        action="store_true",
        help="Time the candidates again. An earlier timing is used otherwise.",
    )
    add_report_argument(group)
    add_prompt_argument(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    from pipeline.choosing import verdict
    from pipeline.choosing.loop import choose
    from pipeline.choosing.trials import Trials
    from pipeline.programs.packing import check_destination

    check_prompts(arguments)
    if out := arguments.out and arguments.out.expanduser().absolute():
        check_destination(out)
    with Trials(invocation(arguments), console.progress, retime=arguments.retime) as trials:
        search = choose(trials, console.progress, is_exhaustive=arguments.exhaustive)
        notes = [*verdict.methods(search), *_refusals(search), *trials.warnings]
        _show(search, trials, notes, console)
        if best := search.best:
            console.say(verdict.why_best(search))
            console.say(f"Overrides: {shlex.join(verdict.overrides_of(best))}")
            if out:
                _ship(trials.done[best], out, arguments.lock_file, console)
        write_choice_reports(arguments, console, search, trials, notes)
    error = None if best else verdict.why_none(search)
    builds = [trial.result.to_json() for trial in trials.done.values()]
    fields = {"ok": error is None, "error": error, **verdict.document(search), "notes": notes}
    console.document({**fields, "builds": builds, "path": out if best else None})
    if error:
        console.error(error)
    return 0 if best else 1


def _refusals(search: "Search") -> list[str]:
    """Without a best candidate, the error gives these."""
    refused = (each for each in search.candidates if each.error and not each.is_tried)
    return [f"[{each.name}] {each.error}" for each in refused if search.best]


def _show(search: "Search", trials: "Trials", notes: list[str], console: Console) -> None:
    from pipeline.choosing.verdict import candidates_table

    results = [(candidate.name, trial.result) for candidate, trial in trials.done.items()]
    built = sum(any(step.status == "built" for step in result.stages) for _, result in results)
    found = candidates_table(search)
    console.say(
        f"{trials.model} for {trials.request.target_name}: tried {len(results)} of {len(found.rows)} "
        f"candidates, and built {built or 'nothing'}"
    )
    console.say(table([found.columns, *found.rows], right=range(1, len(found.columns) - 1)))
    for note in (*notes, *named_notes(results)):
        console.say(f"Note: {note}")
    if search.best and (validation := trials.done[search.best].result.validation):
        console.say(f"Validation passed: {validation['summary']}")
        for warning in validation.get("warnings", ()):
            console.say(f"Warning: {warning}")


def _ship(trial: "Trial", out: Path, lock_file: Path, console: Console) -> None:
    from pipeline.building.lockfile import Lockfile
    from pipeline.commands.pack import pack

    pack(trial.workspace, out, console)
    Lockfile.of(trial.workspace, lock_file).write()
    console.say(f"Wrote {lock_file}")
