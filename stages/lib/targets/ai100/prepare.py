"""Prepares a program for Cloud AI 100: checks the graph, and writes all that the compiler needs."""

from pathlib import Path

import onnx_ir as ir

from stages.lib.ir.lowering import serialised
from stages.lib.ir.program_spec import ProgramNotes, ProgramSpec
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.compiler.inputs import HOST_GRAPH, narrow_ports, write_inputs
from stages.lib.targets.ai100.compiler.partition_file import write_partition_file
from stages.lib.targets.ai100.compiler.script import write_script
from stages.lib.targets.ai100.device.placement import Placement
from stages.lib.targets.ai100.graph.contract import check_contract
from stages.lib.targets.ai100.options import Hardware
from stages.lib.targets.ai100.precision.bfloat16 import convert_to_bf16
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
    is_bf16, samples = spec.precision is Precision.BF16, hardware.sampler != "host"
    if is_bf16 or samples:
        model = ir.load((out / spec.graph).rename(out / HOST_GRAPH), format="protobuf")
        if is_bf16:  # The sampler comes after this, since bf16 is too coarse for its running sums.
            convert_to_bf16(model, narrow_ports(spec))
        if samples:
            takes_masks = hardware.sampler == "guided"
            spec = add_sampler(model.graph, spec, max_top_k=hardware.max_top_k, takes_masks=takes_masks)
        (out / spec.graph).write_bytes(serialised(model))
    notes = check_contract(out / spec.graph, spec, hardware)
    write_inputs(out, spec, hardware)
    write_partition_file(out, hardware)
    Placement(hardware.num_devices, hardware.num_cores, hardware.partitions, hardware.chip).write(out)
    return notes
