"""Writes the files that the compiler reads beside the graph."""

import json
from pathlib import Path

from stages.lib.ir.interface import RETAINED, Interface
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.compiler.node_precision import write_fp32_nodes
from stages.lib.targets.ai100.options import Hardware

GRAPH = "program.onnx"
HOST_GRAPH = "host.graph"
"""The program's graph before it gets a sampler or the type bf16, neither of which the host runs."""
SPECIALIZATIONS = "specializations.json"
CUSTOM_IO = "custom_io.yaml"
QPC = "qpc"
BINARY = "programqpc.bin"
ADAPTER_IDS = "adaptername_to_id.json"


def host_graph(folder: Path) -> str:
    """Return the name of the graph that the host runs. Most often it is the compiler's."""
    return HOST_GRAPH if (folder / HOST_GRAPH).is_file() else ProgramSpec.read(folder).graph


def write_inputs(out: Path, spec: ProgramSpec, hardware: Hardware) -> None:
    files = {SPECIALIZATIONS: _specializations(spec), CUSTOM_IO: _custom_io(spec, hardware)}
    if hardware.has_fp32_nodes:
        write_fp32_nodes(out, hardware.fp32_nodes)
    for name, text in files.items():
        (out / name).write_bytes(text.encode())


def _specializations(spec: ProgramSpec) -> str:
    """Return the specializations in the flat form, because older compilers reject the named one."""
    variants = [{name: str(value) for name, value in symbols.items()} for symbols in spec.specializations]
    return json.dumps({"specializations": variants}, indent=4) + "\n"


def _custom_io(spec: ProgramSpec, hardware: Hardware) -> str:
    """The file has no word for bf16. Such a port has that type in the graph, and is not listed."""
    caches = {port.name for port in spec.interface.states if port.holds_keys_or_values}
    listed = {}
    for name in narrow_ports(spec):
        if hardware.mxint8_kv_cache and name.removesuffix(RETAINED) in caches:
            listed[name] = "mxint8"
        elif spec.precision is not Precision.BF16:
            listed[name] = "float16"
    return "".join(f" - IOName: {name}\n   Precision: {precision}\n\n" for name, precision in listed.items())


def narrow_ports(spec: ProgramSpec) -> list[str]:
    """Return the names of the inputs and outputs that are narrower than float32 on the device."""
    return (_retained_ports if spec.part.graph.keeps_state else _float_ports)(spec.interface)


def _float_ports(interface: Interface) -> list[str]:
    return [port.name for port in interface.inputs + interface.outputs if port.dtype.startswith("float")]


def _retained_ports(interface: Interface) -> list[str]:
    outputs = [p.name for p in interface.outputs if p.name.endswith(RETAINED) and p.dtype.startswith("float")]
    return [name.removesuffix(RETAINED) for name in outputs] + outputs


def partition_file(hardware: Hardware) -> str | None:
    """Return the name of the file that lays the program out on its devices, if it has several."""
    if hardware.partitions > 1:
        return "partitions.json"
    return f"mdp_ts_{hardware.num_devices}.json" if hardware.num_devices > 1 else None
