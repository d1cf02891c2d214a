"""Spares the last layer's MLP the tokens whose logits nobody wants, which are nearly all of a prompt's."""

from collections import Counter

from onnx import GraphProto, NodeProto, helper

from stages.lib.ir.interface import LORA_IDS
from stages.lib.ir.paging import LOGIT_TOKENS
from stages.lib.targets.cpu.library import OPERATOR_SET
from stages.lib.targets.cpu.own.plans import STAND_INS, reads


def pick_tokens_early(graph: GraphProto) -> None:
    """Move the Gather of a flat graph's wanted tokens up to the first residual sum that it can reach."""
    nodes = list(graph.node)
    picking = next((node for node in nodes if node.input[1:] == [LOGIT_TOKENS]), None)
    if picking is None or (found := _earliest_sum(graph, nodes[: nodes.index(picking)], picking)) is None:
        return
    total, passed = found
    shapes = {node.output[0] for node in passed if node.op_type == "Shape"}
    for node in passed:
        if node.op_type == "Reshape" and node.input[1] in shapes:
            node.attribute.append(helper.make_attribute("allowzero", 1))  # No token may be wanted.
    if adapted := [node for node in passed if LORA_IDS in node.input]:
        inputs, picked = ["", LORA_IDS, LOGIT_TOKENS], f"{LORA_IDS}/picked"
        nodes.insert(
            nodes.index(total) + 1, helper.make_node("PickAdapters", inputs, [picked], domain=OPERATOR_SET)
        )
        for node in adapted:
            node.input[list(node.input).index(LORA_IDS)] = picked
    # The names shift along: the last node that was passed now gives what the Gather gave.
    passed[0].output[0], picking.output[0] = picking.output[0], total.output[0]
    total.output[0] = picking.input[0] = f"{total.output[0]}/all_tokens"
    nodes.remove(picking)
    nodes.insert(nodes.index(total) + 1, picking)
    del graph.node[:]
    graph.node.extend(nodes)


def _earliest_sum(
    graph: GraphProto, before: list[NodeProto], picking: NodeProto
) -> tuple[NodeProto, list[NodeProto]] | None:
    """Return the first sum that alone leads to the Gather, and the nodes between the two, from the last."""
    variables = {port.name for port in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in before:
        if not variables.isdisjoint(reads(node)):
            variables.update(node.output)
    readers = Counter(
        [*(name for node in graph.node for name in reads(node)), *(p.name for p in graph.output)]
    )
    # An operator that mixes tokens reads the spans, which no node gives. So no earlier sum is then alone.
    needed, passed, found = Counter(picking.input[:1]), list[NodeProto](), None
    for node in (node for node in reversed(before) if not needed.keys().isdisjoint(node.output)):
        is_ours = node.domain == OPERATOR_SET or node.op_type in STAND_INS
        if not is_ours or any(needed[name] != readers[name] for name in node.output):
            break
        if passed and len(needed) == 1 and node.op_type in ("Add", "Linear"):
            found = node, passed.copy()
        for name in node.output:
            del needed[name]
        needed.update(name for name in reads(node) if name in variables)
        passed.append(node)
    return found
