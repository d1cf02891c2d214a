"""Edits a copy of a program's graph so that it calls our kernels. A node that they do not cover stays."""

from onnx import ModelProto, TensorProto, helper, inliner

from stages.lib.targets.cpu.kernels.body import DOMAIN, Body, inputs
from stages.lib.targets.cpu.kernels.mixers import CACHES, FLOAT16_ATTENTION, swap_mixers
from stages.lib.targets.cpu.kernels.products import SCALES, swap_products
from stages.lib.targets.cpu.native import FP16_CACHE

_INPUTS = {
    "Linear": 7,
    "Experts": 11,
    "Attention": 10,
    FLOAT16_ATTENTION: 10,
    "Convolution": 5,
    "DeltaRule": 6,
    "Norm": 3,
}


def swap_kernels(graph: bytes, threads: int) -> bytes:
    model = ModelProto.FromString(graph)
    fp16_cache = any(entry.key == FP16_CACHE for entry in model.metadata_props)
    for proto in (*model.functions, model.graph):
        body = Body(proto)
        swap_products(body)
        swap_mixers(body, fp16_cache=fp16_cache)
        body.write_back()
    for owner in (*model.functions, model):
        owner.opset_import.add(domain=DOMAIN, version=1)
    # ONNX Runtime cannot infer types through a function that calls custom operators.
    model = inliner.inline_local_functions(model)
    main = Body(model.graph)
    _read_scales_in_place(model, main)
    _narrow_caches(model, main)
    main.prune()
    _form_teams(model, main, threads)
    main.write_back()
    return model.SerializeToString()


def _form_teams(model: ModelProto, main: Body, threads: int) -> None:
    """Tell each of our operators its threads, and the weights that they can fetch while they wait."""
    weights, upcoming = {tensor.name for tensor in model.graph.initializer}, ""
    for node in reversed(main.nodes):
        if node.domain == DOMAIN:
            node.attribute.append(helper.make_attribute("threads", threads))
            node.input[:] = [*inputs(node, _INPUTS[node.op_type]), upcoming]
            if node.op_type in SCALES:
                upcoming = node.input[1] if node.op_type == "Linear" and node.input[1] in weights else ""


def _read_scales_in_place(model: ModelProto, main: Body) -> None:
    """Skip the widening of float16 scales, which would copy them."""
    weights = {tensor.name for tensor in model.graph.initializer}
    for node in main.each(*SCALES):
        for index in SCALES[node.op_type]:
            if (cast := main.producer(node.input[index], "Cast")) and cast.input[0] in weights:
                node.input[index] = cast.input[0]


def _narrow_caches(model: ModelProto, main: Body) -> None:
    """Give float16 to the ports of the caches that our attention keeps in it."""
    caches = {
        value for node in main.each(FLOAT16_ATTENTION) for value in (*node.input[CACHES], *node.output[1:])
    }
    for port in (*model.graph.input, *model.graph.output):
        if port.name in caches:
            port.type.tensor_type.elem_type = TensorProto.FLOAT16
