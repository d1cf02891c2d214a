import numpy as np
import onnx_ir as ir
import pytest

from stages.lib.ir.builder import OPSET
from stages.lib.ir.forms import Forms
from stages.lib.ir.scope import GraphOptions, Scope
from stages.lib.targets.shared.host import ort
from stages.lib.targets.shared.kernels.rotary import angles


@pytest.mark.parametrize("bound", [None, 70001])
def test_angles_are_right_at_far_positions_and_no_value_leaves_the_range_of_fp16(bound):
    frequencies, axes = np.float32([1, 0.1, 1e-3, 1e-7]), [0, 1, 2, 0]
    op = Scope(GraphOptions(None, slots=False, forms=Forms(positions=bound)))
    places = ir.val("places", ir.DataType.INT64, [3, 1, 3])
    waves = angles(op, places, frequencies=frequencies.tolist(), axes=axes, scale=1.5, positions=262144)
    graph = op.graph([places], waves)
    graph.opset_imports[""] = OPSET
    session = ort.InferenceSession(ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString())
    positions = np.array([[[0, 129, 262143]], [[5, 70000, 1]], [[16384, 3, 1000000]]])
    positions %= bound or 2**21
    turned = positions[axes, 0].T * frequencies.astype(np.float64)
    for actual, wave in zip(session.run(None, {"places": positions}), (np.cos, np.sin), strict=True):
        np.testing.assert_allclose(actual[0], 1.5 * wave(turned), atol=1e-6)
    tables = [node.attributes["value"].value.numpy() for node in graph if node.op_type == "Constant"]
    assert max(np.abs(table).max() for table in tables if table.dtype == np.float32) <= 1.5
