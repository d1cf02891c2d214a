"""A graph of operators that the provider lacks is captured, and a replay gives what the CPU does."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.lowering import serialised
from stages.lib.targets.gpu import provider
from stages.lib.targets.gpu.placement import keep_on_device
from stages.lib.targets.shared.host import ort


def awkward(op, x):
    length, floats = op.dim(x, 1), op.to_float(x)
    indices = op.Unsqueeze(op.ArgMax(x, axis=1, keepdims=0), [1])
    return [
        op.Mod(x, 7),
        op.Mod(floats, 2.5, fmod=1),
        op.Sign(floats),
        op.to_float(op.Or(op.Less(x, -9), op.Greater(x, 9))),
        op.Add(op.CumSum(op.cut(x, 1, 1), 1), op.Div(op.Add(length, op.Size(x)), 4)),
        op.ScatterElements(floats, indices, op.cut(floats, 1, 0, 1), axis=1),
        op.Add(op.ConstantOfShape(op.Shape(x)), floats),
        op.Flatten(op.Transpose(x), axis=0),
    ]


@pytest.mark.slow
def test_a_replay_follows_new_inputs(adapter):
    op, x = GraphBuilder(), ir.val("x", ir.DataType.INT64, ["rows", "columns"])
    graph = op.graph([x], awkward(op, x))
    graph.opset_imports[""] = 23
    model = ir.Model(graph, ir_version=11)
    on_cpu = ort.InferenceSession(serialised(model), providers=["CPUExecutionProvider"])
    with pytest.raises(Exception, match="graph capture"):
        provider.load(serialised(model), captures=True)

    keep_on_device(model)
    once = serialised(model)
    keep_on_device(again := ir.from_proto(onnx.load_from_string(once)))
    assert len(again.graph) == len(model.graph)

    samples = np.random.default_rng(0).integers(-20, 20, (3, 2, 5))
    session = provider.load(once, captures=True)
    binding, given = session.io_binding(), provider.upload(session, samples[0])
    results = [provider.upload(session, np.zeros_like(y)) for y in on_cpu.run(None, {"x": samples[0]})]
    binding.bind_ortvalue_input("x", given)
    for port, result in zip(session.get_outputs(), results, strict=True):
        binding.bind_ortvalue_output(port.name, result)
    for sample in samples:
        given.update_inplace(sample)
        session.run_with_iobinding(binding)
        for result, expected in zip(results, on_cpu.run(None, {"x": sample}), strict=True):
            np.testing.assert_array_equal(provider.download(result, expected.dtype), expected)
