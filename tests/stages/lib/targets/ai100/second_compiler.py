"""Compiles a program's graph with OpenVINO, a real compiler that shares no code with ONNX Runtime."""

import sys

import numpy as np
import onnx
import onnx.inliner

from stages.lib.targets.shared.host import ort

# OpenVINO reports its own import unless it finds no telemetry package.
sys.modules["openvino_telemetry"] = None

import openvino  # noqa: E402


def at_static_shapes(folder, spec, symbols):
    """Return the graph with its weights loaded, its functions inlined and its symbols fixed."""
    model = onnx.load(folder / spec.graph, load_external_data=False)
    onnx.load_external_data_for_model(model, str(folder.parent))
    for port in (*model.graph.input, *model.graph.output):
        for dim in port.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_value = symbols[dim.dim_param]
    return onnx.inliner.inline_local_functions(model).SerializeToString()


def feeds_for(spec, symbols, vocabulary=400):
    """Return a chunk that continues a sequence, with padding and image tokens, over random state."""
    random = np.random.default_rng(0)
    feeds = {}
    for port in spec.interface.inputs:
        shape = port.sized(symbols)
        is_float = port.dtype.startswith("float")
        feeds[port.name] = (random.normal(0, 0.3, shape) if is_float else np.zeros(shape)).astype(port.dtype)
    if spec.part.graph.is_tower:
        return feeds
    feeds["input_ids"][:] = random.integers(20, vocabulary, feeds["input_ids"].shape)
    feeds["position_ids"][:] = 5 + np.arange(symbols["seq_len"])
    feeds["position_ids"][..., max(1, symbols["seq_len"] - 3) :] = -1
    for name in (name for name in feeds if "_length." in name):  # Two pending tokens stay.
        feeds[name][:] = 3
    if spec.interface.vision:
        feeds["input_ids"][:, 1:3] = spec.interface.vision.image_token_id
    if "batch_index" in feeds:
        feeds["batch_index"][:, 0] = np.arange(symbols["full_batch_size"])[::-1][: symbols["batch_size"]]
    return feeds


def compiled(graph):
    """Return a function that runs the graph on OpenVINO, and the most axes that it found a tensor to have."""
    core = openvino.Core()
    model = core.read_model(graph)
    assert not model.is_dynamic()
    rank = max(
        output.partial_shape.rank.get_length() for node in model.get_ops() for output in node.outputs()
    )
    ports = openvino.preprocess.PrePostProcessor(model)
    for side, own in ((ports.input, model.inputs), (ports.output, model.outputs)):
        for index in (index for index, port in enumerate(own) if port.element_type == openvino.Type.bf16):
            side(index).tensor().set_element_type(openvino.Type.f32)
    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    program = core.compile_model(ports.build(), "CPU", exact | {"INFERENCE_NUM_THREADS": 1})

    def run(feeds):
        return program([feeds[min(port.names & feeds.keys())] for port in program.inputs]).to_tuple()

    return run, rank


def run_on_both(graph, feeds):
    """Return OpenVINO's outputs, ONNX Runtime's, and the most axes of any tensor."""
    run, rank = compiled(graph)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return run(feeds), ort.InferenceSession(graph, options).run(None, feeds), rank
