"""Runs an opening's tokens through the build's programs, and writes the state that they leave."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from stages.lib.runtime.base_program import BaseProgram
from stages.lib.runtime.bundle import Bundle, PartFiles
from stages.lib.runtime.scheduling.shipped import compute_prefix
from stages.lib.runtime.sequences import Sequences
from stages.lib.targets import open_session
from stages.prefixes.openings import Opening
from stages.prefixes.options import PrefillOptions
from stages.progress import Progress


def run(
    out: Path,
    options: PrefillOptions,
    progress: Progress,
    *,
    opening: Path,
    model: Path,
    programs: Mapping[str, Path],
) -> None:
    given = Opening.read(opening)
    bundle = Bundle(model, {name: PartFiles.at(folder) for name, folder in programs.items()})
    with BaseProgram(bundle, partial(open_session, options=options.run), progress) as program:
        sessions = [program.open_part(spec) for spec in bundle.stateful_specs]
        sequences = Sequences(bundle.stateful_specs[0], sessions[0], sessions[-1])
        name, ids, runner = given.name, given.token_ids, sessions[-1].runner
        with closing(sequences.runner), progress.task(f"Prefilling {name}", len(ids)) as advance:
            compute_prefix(out, sequences, name, ids, runner, options.runner_version, advance)
