"""Writes the file that tells the compiler which devices a program has, and which nodes run on each."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import onnx_ir as ir

from stages.lib.ir.interface import RETAINED
from stages.lib.ir.layers import LAYERS, layer_calls
from stages.lib.targets.ai100.compiler.inputs import GRAPH, partition_file
from stages.lib.targets.ai100.graph.operators import NORMS
from stages.lib.targets.ai100.options import Hardware

_LEAST_SUB_FUNCTION = 100
"""A function of fewer nodes is inlined, even with `-sub-functions`."""
_NEVER_FOLDED = ("Constant", "Identity", "If", "Loop", "DequantizeLinear")


def write_partition_file(out: Path, hardware: Hardware) -> None:
    """Write it beside the program's graph, unless the program has one device."""
    if name := partition_file(hardware):
        own = hardware.partition_file
        (out / name).write_bytes(own.read() if own else _contents(out / GRAPH, hardware))


def _contents(graph: Path, hardware: Hardware) -> bytes:
    ids = list(range(hardware.num_devices))
    devices = ({"deviceId": number, "numCores": hardware.num_cores} for number in ids)
    partitions: list[dict[str, Any]] = [
        {"name": f"Partition{number}", "devices": list(islice(devices, hardware.slices))}
        for number in range(hardware.partitions)
    ]
    if hardware.partitions > 1:
        for partition, names in zip(partitions, _node_lists(ir.load(graph), hardware), strict=True):
            partition["nodeList"] = names
    contents = {"connections": [{"devices": ids, "type": "p2p"}], "partitions": partitions}
    return f"{json.dumps(contents, indent=4)}\n".encode()


def _node_lists(model: ir.Model, hardware: Hardware) -> list[list[str]]:
    """Return each partition's nodes in the graph's order. A partition ends with its last layer's call."""
    calls = layer_calls(model.graph)
    ends = {calls[partition.stop - 1] for partition in hardware.layout[:-1]}
    lists: list[list[str]] = [[] for _ in hardware.layout]
    constants: set[ir.Value | None] = {None, *model.graph.initializers.values()}
    first_reader: dict[ir.Value | None, int] = {}
    current = 0
    for node in model.graph:
        is_folded = node.op_type not in _NEVER_FOLDED and constants.issuperset(node.inputs)
        if is_folded or node.op_type == "Constant":
            constants.update(node.outputs)
        for value in node.inputs:
            first_reader.setdefault(value, current)
        # Image features are handed on unchanged. Both ends share a buffer, which lies where it is read.
        hands_on = node.op_type == "Identity" and str(node.outputs[0].name).endswith(RETAINED)
        if not is_folded:
            lists[first_reader[node.inputs[0]] if hands_on else current] += _names(node, model, hardware)
        current += node in ends
    return lists


def _names(node: ir.Node, model: ir.Model, hardware: Hardware) -> Iterator[str]:
    """Yield what the compiler calls the node, or each node of the function that it puts in its place."""
    function = model.functions.get(node.op_identifier())
    may_stay = node.domain == LAYERS and hardware.sub_functions
    if function is None or node.domain == NORMS or (may_stay and len(function) >= _LEAST_SUB_FUNCTION):
        yield str(node.name)
    else:
        yield from (f"{node.name}/{name}" for inner in function for name in _names(inner, model, hardware))
