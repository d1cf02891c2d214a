"""The host's imitation of the card's arithmetic, against NumPy's fp16 and the definition of MXINT8."""

import numpy as np
import onnx_ir as ir
import pytest

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.layers import LAYERS, name_call
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.quantize.microscaling import round_to_mxfp6
from stages.lib.targets.ai100.precision.simulation import Arithmetic, simulate, to_mxint8
from stages.lib.targets.shared.host import ort

X = np.random.RandomState(0).randn(6, 40).astype(np.float32)


def model_of(body):
    """A graph of one layer, whose function is `body(op, x)`."""
    op, inner = GraphBuilder("layer/"), ir.val("hidden")
    graph = op.graph([inner], [body(op, inner)], "kind")
    op, x = GraphBuilder(), ir.val("x", ir.DataType.FLOAT, ["rows", "columns"])
    main = op.graph([x], [y := op.emit("kind", x, domain=LAYERS)], "main")
    y.dtype = ir.DataType.FLOAT
    name_call(main[0], 0)
    for each in (graph, main):
        each.opset_imports.update({"": 17, LAYERS: 1})
    return ir.Model(main, ir_version=8, functions=[ir.Function(LAYERS, "kind", graph=graph, attributes=())])


def run(model, x):
    return ort.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, {"x": x})[0]


def simulated(body, x, fp32_nodes=()):
    simulate(model := model_of(body), Arithmetic(False, fp32_nodes, {}), None)
    return run(model, x)


def test_each_node_gives_what_fp16_arithmetic_gives():
    def body(op, x):
        counted = op.to_float(op.Add(op.dim(x, 1), 4001))
        return op.Sub(op.Add(op.Mul(op.Transpose(x), 1.2345), op.Div(counted, 100.0)), 40.0)

    half = np.float16
    expected = X.T.astype(half) * half(1.2345) + half(4041) / half(100) - half(40)
    assert np.array_equal(simulated(body, X), expected)


def test_an_overflow_is_infinite_unless_its_node_and_its_reader_are_kept_in_fp32():
    def body(op, x):
        return op.Sqrt(op.Mul(x, x))

    x = np.float32([[3, 300]])
    for kept in ([], ["layer/Mul_0.0"], ["layer/Sqrt_1.0"]):
        assert simulated(body, x, kept).tolist() == [[3, np.inf]]
    assert simulated(body, x, ["layer/Mul_0.0", "layer/Sqrt_1.0"]).tolist() == [[3, 300]]


def test_mxint8_has_seven_bits_under_a_power_of_two_that_32_values_share():
    x = X.astype(np.float16).astype(np.float32)
    x[0], x[1, 3], x[2, 5], x[3, 35] = 0, 8, 15.99, -(2.0**14)
    expected = np.zeros_like(x)
    for block in (slice(0, 32), slice(32, 40)):
        step = np.exp2(np.frexp(np.abs(x[:, block]).max(1, keepdims=True))[1] - 7.0)
        expected[:, block] = np.round(x[:, block] / step).clip(-127, 127) * step
    assert np.array_equal(run(model_of(lambda op, x: to_mxint8(op, x, 40)), x), expected)


def test_mxfp6_takes_the_experts_and_the_output_matrix_but_no_table_or_norm(build):
    folder = build("model=qwen3_moe", "hw=ai100", "precision=mxfp6", "until=compile").step("compile").path
    model = ir.load(path := folder / ProgramSpec.read(folder).graph)
    ir.external_data.set_base_dir(model.graph, folder.parent)
    stored = {name: value.const_value for name, value in model.graph.initializers.items()}
    rounded = simulate(model, Arithmetic.read(folder), folder.parent)
    assert set(rounded) == {name for name in stored if "T" in name.split(".")}, path
    experts = next(name for name in rounded if "experts" in name)
    last = stored[experts].numpy().reshape(-1, *rounded[experts].shape[-2:])[-1].astype(np.float32)
    assert np.array_equal(rounded[experts].reshape(-1, *last.shape)[-1], round_to_mxfp6(last))


@pytest.mark.parametrize("setting", ["precision=mxfp6", "hw.mxint8_kv_cache=true"])
@pytest.mark.slow
def test_each_narrower_format_costs_more_and_the_cost_is_called_an_estimate(build, setting):
    plain, narrower = (
        build("model=llama", "hw=ai100", "ctx_len=128", *more).validation for more in ([], [setting])
    )
    assert plain["kl_is_estimate"] and "estimated" in plain["summary"] and "simulated" in plain["runner"]
    assert 0 < 10 * plain["kl"] < narrower["kl"]
