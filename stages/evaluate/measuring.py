"""These two steps of the evaluate stage open a build's programs and measure them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from stages.evaluate.options import HarnessOptions, RunsOn
from stages.evaluate.predictions import OriginalPredictions
from stages.evaluate.text import measure_text
from stages.evaluate.windows import TextWindows
from stages.lib.ir.interface import Port
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.parameters import Parameters
from stages.lib.runtime.bundle import Bundle, PartFiles
from stages.lib.runtime.program import Program
from stages.lib.runtime.session import Session
from stages.lib.targets import find_target
from stages.lib.targets.inspection import Inspection
from stages.progress import Progress


def run_on_text(
    out: Path,
    options: RunsOn,
    progress: Progress,
    *,
    model: Path,
    programs: Mapping[str, Path],
    text: Path,
    original: Path,
    checkpoint: Checkpoint,
) -> None:
    predictions = OriginalPredictions(original, Parameters(model, checkpoint, progress))
    with open_program(_bundle(model, programs), options, progress) as program:
        measure_text(program, TextWindows.read(text), predictions, progress).write(out)


def run_on_tasks(
    out: Path,
    options: HarnessOptions,
    progress: Progress,
    *,
    model: Path,
    programs: Mapping[str, Path],
    files: Mapping[str, Path],
    revisions: Mapping[str, str],
) -> None:
    """The harness finds `files` by itself. They are an input so that their content is in the key."""
    with progress.task("Loading lm-evaluation-harness"):
        from stages.evaluate.harness import measure_tasks
    with open_program(_bundle(model, programs), options.device, progress) as program:
        measure_tasks(program, options.suite, progress, revisions).write(out)


def _bundle(model: Path, programs: Mapping[str, Path]) -> Bundle:
    return Bundle(model, {name: PartFiles.at(folder) for name, folder in programs.items()})


def open_program(bundle: Bundle, device: RunsOn, progress: Progress) -> Program:
    """Open a program as it is shipped, or with a card's arithmetic if the device simulates that."""
    target, added = find_target(device.target), list[Port]()

    def open_session(part: PartFiles) -> Session:
        if not device.simulate:
            return target.open_session(part, device.run)
        opened = target.open_inspected(part, device.run, Inspection(simulate=True, all_logits=True))
        added[:] = opened.added_inputs
        return opened.session

    def as_opened(spec: ProgramSpec) -> ProgramSpec:
        return replace(spec, interface=replace(spec.interface, inputs=(*spec.interface.inputs, *added)))

    return Program(bundle, open_session, progress, as_opened, replace(device.run, speculation="off"))
