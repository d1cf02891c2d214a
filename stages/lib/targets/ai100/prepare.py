"""Prepares a program for Cloud AI 100: checks the graph, and writes all that the compiler needs."""

from pathlib import Path

from stages.lib.ir.program_spec import ProgramNotes, ProgramSpec
from stages.lib.targets.ai100.compiler.inputs import write_inputs
from stages.lib.targets.ai100.compiler.partition_file import write_partition_file
from stages.lib.targets.ai100.compiler.script import write_script
from stages.lib.targets.ai100.device.placement import Placement
from stages.lib.targets.ai100.graph.contract import check_contract
from stages.lib.targets.ai100.options import Hardware
from stages.lib.targets.ai100.sampling.graph import add_sampler
from stages.lib.targets.ai100.vllm import write_vllm_settings
from stages.progress import Progress


def prepare(out: Path, export: Path, spec: ProgramSpec, hardware: Hardware, progress: Progress) -> None:
    with progress.task("Checking the graph against the compiler's rules"):
        notes = write_checked_inputs(out, spec, hardware)
    if notes:
        ProgramNotes(tuple(notes)).write(out)
    write_script(out, spec, hardware)
    write_vllm_settings(out, export, spec, hardware)


def write_checked_inputs(out: Path, spec: ProgramSpec, hardware: Hardware) -> list[str]:
    """Finish and check the graph, and write what the compiler and the card need. Return notes on it."""
    if hardware.sampler != "host":
        spec = add_sampler(out, spec, takes_masks=hardware.sampler == "guided")
    notes = check_contract(out / spec.graph, spec, hardware)
    write_inputs(out, spec, hardware)
    write_partition_file(out, hardware)
    Placement(hardware.num_devices, hardware.num_cores, hardware.partitions).write(out)
    return notes
