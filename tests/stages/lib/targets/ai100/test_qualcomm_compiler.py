"""The AI 100's graphs go through Qualcomm's compiler for Hexagon, whose emulator computes in real fp16."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.lowering import serialised
from stages.lib.ir.patterns import prune, replace
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.targets.ai100.doctor import tiny_graphs
from stages.lib.targets.ai100.doctor.samples import SAMPLES
from stages.lib.targets.ai100.doctor.trying import write_program
from stages.lib.targets.shared.host import ort
from tests.stages.lib.targets.ai100.second_compiler import at_static_shapes, feeds_for
from tests.stages.lib.targets.ai100.test_known_forms import LAYERS, fewest_layers, language_programs
from tests.support.hexagon import error, on_both

pytestmark = pytest.mark.usefixtures("compiler")
TOLERANCE = SAMPLES[0].tolerance
"""`doctor` allows a card the same."""


def with_exact_choices(graph, feeds):
    """Give each router float32's choice of experts, since fp16 turns near-ties and all that follows them."""
    model = ir.from_proto(onnx.load_from_string(graph))
    if not (routers := [node for node in model.graph if node.op_type == "TopK"]):
        return graph
    ports = list(model.graph.outputs)
    model.graph.outputs[:] = [node.outputs[1] for node in routers]
    choices = ort.InferenceSession(serialised(model)).run(None, feeds)
    model.graph.outputs[:] = ports
    for node, chosen in zip(routers, choices, strict=True):
        op = GraphBuilder(f"{node.name}/")
        replace(node.outputs[0], op.GatherElements(node.inputs[0], chosen, axis=-1))
        replace(node.outputs[1], op.value(chosen))
        model.graph.insert_before(node, op.nodes)
    prune(model.graph)
    return serialised(model)


def assert_right_in_fp16(folder):
    spec = ProgramSpec.read(folder)
    for symbols in spec.specializations:
        feeds = feeds_for(spec, symbols)
        feeds["input_ids"] %= spec.interface.outputs[0].shape[-1]
        graph = with_exact_choices(at_static_shapes(folder, spec, symbols), feeds)
        actual, expected, on_cpu = on_both(graph, feeds)
        assert on_cpu <= {"GatherND", "Einsum"}
        for port, ours, exact in zip(spec.interface.outputs, actual, expected, strict=True):
            if port.name.startswith("past_"):  # The last place takes whichever padding is written last.
                ours, exact = ours[:, :, :-1], exact[:, :, :-1]
            assert np.isfinite(ours).all() and error(ours, exact) < TOLERANCE, port.name


@pytest.mark.slow
@pytest.mark.parametrize("model", LAYERS)
def test_a_family_is_right_in_fp16(build, model):
    assert_right_in_fp16(*language_programs(build(*fewest_layers(model), "until=compile")))


@pytest.mark.parametrize(
    "sample",
    [s for s in SAMPLES if s.mixer is tiny_graphs.large_norm or s.hardware.attention_block_size],
    ids=lambda sample: sample.form,
)
def test_large_activations_and_masked_blocks_are_right_in_fp16(sample, tmp_path):
    write_program(sample, tmp_path / "program")
    assert_right_in_fp16(tmp_path / "program")
