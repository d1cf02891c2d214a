"""Joins a flat graph's operators into plans, which our library runs with no return to ONNX Runtime.

A Plan node numbers its values: first its inputs, and then each step's results. Its attributes are:

    steps, values               How many there are.
    <step>.operator             The step's operator, from the list in c/operators.c.
    <step>.inputs               The numbers of its inputs. One that is left out is -1.
    <step>.results              How many values it gives.
    <step>.<name>               Each of its own attributes.
    <output>.output             The number of the value that this output of the node is.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from stages.lib.targets.cpu.library import OPERATOR_SET

PLAN = "Plan"
_ANY = None
STAND_INS: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("Add", "Sub", "Mul", "Div", "Sigmoid", "CumSum", "Shape")},
    "Reshape": {"allowzero": _ANY},
    **{name: {"axis": _ANY} for name in ("Split", "Gather")},
    "Softmax": {"axis": -1},
    "TopK": {"axis": -1, "largest": 1, "sorted": _ANY},
}
"""The library also has these of ONNX's operators, for floats, and with no attributes but these."""
_INTEGER_RESULTS = {("Shape", 0), ("TopK", 1), ("PickAdapters", 0)}
_MOST_CHOSEN = 32
"""Our TopK suits a router. For many more, ONNX Runtime's is faster."""


def join_into_plans(graph: GraphProto) -> None:
    """Replace our operators, and the small ones between them, with as few plans as the other nodes allow."""
    constants = {node.output[0]: node for node in graph.node if node.op_type == "Constant"}
    given = {port.name: port.type.tensor_type.elem_type for port in graph.input}
    given |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    given |= {name: node.attribute[0].t.data_type for name, node in constants.items()}
    types: dict[str, int] = {}
    phase_of: dict[str, int] = {}
    crossing = {port.name for port in graph.output}
    phases: dict[int, list[NodeProto]] = defaultdict(list)
    # The phases take turns: the even ones are ONNX Runtime's, and each odd one is a plan.
    for node in graph.node:
        is_step = node.domain == OPERATOR_SET or _has_stand_in(node, types, given, constants)
        phase = max((phase_of.get(name, 0) for name in reads(node)), default=0)
        phase += phase % 2 != is_step
        phases[phase].append(node)
        crossing.update(name for name in reads(node) if phase_of.get(name) != phase)
        for index, name in enumerate(node.output):
            phase_of[name] = phase
            if is_step:
                is_integer = (node.op_type, index) in _INTEGER_RESULTS
                types[name] = TensorProto.INT64 if is_integer else TensorProto.FLOAT
    nodes: list[NodeProto] = []
    for phase, own in sorted(phases.items()):
        nodes += [_plan(own, crossing)] if phase % 2 else own
    del graph.node[:]
    graph.node.extend(nodes)
    # ONNX Runtime cannot infer the types of a plan's outputs.
    declared = {port.name for port in (*graph.output, *graph.value_info) if port.type.tensor_type.elem_type}
    outputs = (name for name in types if name in crossing and name not in declared)
    graph.value_info.extend(helper.make_tensor_value_info(name, types[name], None) for name in outputs)


def operators_of(node: NodeProto) -> list[str]:
    """Return the operator of each of a plan's steps, or any other node's own."""
    if node.op_type != PLAN:
        return [node.op_type]
    named = {each.name: each for each in node.attribute}
    return [named[f"{index}.operator"].s.decode() for index in range(named["steps"].i)]


def _has_stand_in(
    node: NodeProto, types: Mapping[str, int], given: Mapping[str, int], constants: Mapping[str, NodeProto]
) -> bool:
    """Say whether the library has the node's operator, and the node works on floats that a step gave.

    `types` has the types of the steps' results, and `given` those of the graph's inputs and constants.
    """
    if node.domain or (allowed := STAND_INS.get(node.op_type)) is None:
        return False
    if any(each.name not in allowed or allowed[each.name] not in (_ANY, each.i) for each in node.attribute):
        return False
    if node.op_type in ("Gather", "CumSum"):  # ONNX also lets these take int32.
        index = node.input[1]
        if types.get(index, given.get(index)) != TensorProto.INT64:
            return False
    if node.op_type == "TopK":
        k = constants.get(node.input[1])
        if k is None or numpy_helper.to_array(k.attribute[0].t).item() > _MOST_CHOSEN:
            return False
    return any(types.get(name) == TensorProto.FLOAT for name in node.input)


def reads(node: NodeProto) -> Iterator[str]:
    """Yield the names of the values that a node reads, in its subgraphs too."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def _plan(steps: Sequence[NodeProto], read_elsewhere: Container[str]) -> NodeProto:
    results = dict.fromkeys(name for step in steps for name in step.output)
    inputs = dict.fromkeys(name for step in steps for name in reads(step) if name not in results)
    numbers = {"": -1} | {name: number for number, name in enumerate(inputs | results)}
    outputs = [name for name in results if name in read_elsewhere]
    settings: dict[str, Any] = {"steps": len(steps), "values": len(inputs) + len(results)}
    settings |= {f"{index}.output": numbers[name] for index, name in enumerate(outputs)}
    for index, step in enumerate(steps):
        # One of ONNX's operators lacks the input for the upcoming weights.
        given = [numbers[name] for name in [""] * (not step.domain) + list(step.input)]
        own = {each.name: helper.get_attribute_value(each) for each in step.attribute}
        own |= {"operator": step.op_type, "inputs": given, "results": len(step.output)}
        settings |= {f"{index}.{name}": value for name, value in own.items()}
    return helper.make_node(
        PLAN, [*inputs], outputs, f"{PLAN}/{steps[0].name}", domain=OPERATOR_SET, **settings
    )
