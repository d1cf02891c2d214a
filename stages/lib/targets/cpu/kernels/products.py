"""Swaps in the operators for products and norms, and fuses what surrounds a product into it.

    Linear(x, *matrix, norm, residual)        residual + scale * (matrix @ rms_norm(x)). If `gated`, the first
                                              half of the product's rows gates the second.
    Experts(x, chosen, routing weights, *gate_up, *down)
    Norm(x, weight, gate)                     rms_norm(x) * silu(gate)

A matrix is four inputs: values, scales, zero points and bias. Its input is rounded to `terms` bytes.
"""

from typing import Any

from onnx import NodeProto, helper

from stages.lib.targets.cpu.kernels.body import Body, attributes, inputs, own_node

SCALES = {"Linear": (2,), "Experts": (4, 8)}
"""The inputs that are scales. They may be float16."""
_NORM, _RESIDUAL = 5, 6
_FLOATS = {"bits": 32}
_SILU = ("Mul", "gate", ("Sigmoid", "gate"))
_ROUTER_LOGITS = ("ScatterElements", "unchosen", "chosen", ("Log", ("Max", "routing_weights")))


def swap_products(body: Body) -> None:
    _swap_linears(body)
    _swap_experts(body)
    hidden_states = _swap_norms(body)
    _fuse_gates(body)
    body.prune()
    _fuse_norms(body)
    _fuse_residuals(body, hidden_states)


def _blocks(stock: dict[str, Any], bits: str) -> dict[str, int]:
    # Without `accuracy_level`, a stock operator keeps float32's accuracy. Three terms do the same.
    terms = 1 if stock.get("accuracy_level") else 3
    return {"bits": stock[bits], "block_size": stock["block_size"], "terms": terms}


def _swap_linears(body: Body) -> None:
    for node in body.each("MatMulNBits"):
        x, values, scales, zero_points, group_index, bias = inputs(node, 6)
        if not group_index:
            given = x, values, scales, zero_points, bias, "", ""
            body.replace(node, own_node("Linear", given, node.output, **_blocks(attributes(node), "bits")))
    for node in body.each("FusedMatMul"):
        if attributes(node) == {"transB": 1}:
            body.replace(node, own_node("Linear", inputs(node, 7), node.output, **_FLOATS))


def _swap_experts(body: Body) -> None:
    """Give the operator the model's own routing, which the export had to turn into logits."""
    for op_type in ("QMoE", "MoE"):
        pattern = "Mul", (f"{op_type} as mixed", "x", _ROUTER_LOGITS), ("ReduceSum", "routing_weights")
        for node, bound in body.find(pattern):
            stock, given = attributes(body[bound["mixed"]]), inputs(body[bound["mixed"]], 13)
            if (stock["activation_type"], stock.get("swiglu_fusion")) != (b"swiglu", 1):
                continue
            if op_type == "QMoE":
                matrices = [*given[2:4], given[11], given[4], *given[5:7], given[12], given[7]]
                settings: dict[str, Any] = _blocks(stock, "expert_weight_bits")
            else:
                matrices, settings = [given[2], "", "", given[3], given[4], "", "", given[5]], dict(_FLOATS)
            settings |= {"alpha": stock["activation_alpha"], "beta": stock["activation_beta"]}
            settings["limit"] = stock.get("swiglu_limit")
            routed = bound["x"], bound["chosen"], bound["routing_weights"]
            body.replace(node, own_node("Experts", [*routed, *matrices], node.output, **settings))


def _swap_norms(body: Body) -> set[str]:
    """Return the sums that were normalised. Those are known to be whole hidden states."""
    sums = set()
    for node in body.each("RMSNormalization"):
        body.replace(node, own_node("Norm", node.input, node.output, epsilon=attributes(node)["epsilon"]))
    for node in body.each("SkipSimplifiedLayerNormalization"):
        (*terms, weight), (normed, _, _, total) = node.input, node.output
        norm = own_node("Norm", [total, weight], [normed], **attributes(node))
        body.replace(node, helper.make_node("Add", terms, [total]), norm)
        sums.add(total)
    return sums


def _fuse_gates(body: Body) -> None:
    for node, bound in body.find(("Mul", ("Norm as normed", "x", "weight"), _SILU)):
        if len((norm := body[bound["normed"]]).input) == 2:
            body.replace(
                node, own_node("Norm", [*norm.input, bound["gate"]], node.output, **attributes(norm))
            )
    for node, bound in body.find(("Mul", _SILU, ("Split as up", ("Linear as joined",), "sizes"))):
        halves, sizes = body[bound["up"]].output, body.constant(bound["sizes"])
        if halves == [bound["gate"], bound["up"]] and sizes is not None and sizes[0] == sizes[1]:
            linear = body[bound["joined"]]
            if attributes(body[bound["up"]])["axis"] == -1 and "gated" not in attributes(linear):
                body.replace(node, _amended(linear, node.output[0], {}, gated=1, alpha=1.0))


def _fuse_norms(body: Body) -> None:
    """Let each product normalise its own input, if only products read the norm."""
    for norm in body.each("Norm"):
        readers, normed = body.readers(norm.output[0]), norm.output[0]
        if len(norm.input) == 2 and all(r.op_type == "Linear" and r.input[0] == normed for r in readers):
            for linear in readers:
                changes = {0: norm.input[0], _NORM: norm.input[1]}
                body.replace(linear, _amended(linear, linear.output[0], changes, **attributes(norm)))


def _fuse_residuals(body: Body, hidden_states: set[str]) -> None:
    """Add the residual as the product is written. Only sums that cannot broadcast are taken."""
    for term in (("Linear as product",), ("Mul", ("Linear as product",), ("Constant as scale",))):
        for node, bound in body.find(("Add", "residual", term)):
            scale = body.constant(bound["scale"]).ravel().tolist() if "scale" in bound else [1.0]
            linear, is_whole = body[bound["product"]], hidden_states & {node.output[0], bound["residual"]}
            is_free = body.has_one_reader(bound["product"]) and not linear.input[_RESIDUAL]
            if is_whole and is_free and len(scale) == 1:
                changes = {_RESIDUAL: bound["residual"]}
                body.replace(node, _amended(linear, node.output[0], changes, scale=scale[0]))


def _amended(linear: NodeProto, output: str, changes: dict[int, str], **settings: Any) -> NodeProto:
    given = [changes.get(index, value) for index, value in enumerate(linear.input)]
    return own_node("Linear", given, [output], **attributes(linear), **settings)
