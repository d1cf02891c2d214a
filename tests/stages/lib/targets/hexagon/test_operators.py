"""What the dialect writes stays on the NPU, and is right in its fp16, where the plain operator is not."""

import numpy as np
import onnx_ir as ir
import pytest

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.lowering import serialised
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.ir.weights import Weight
from stages.lib.quantize.blocks import Blocks
from stages.lib.targets.hexagon import dialect
from stages.lib.targets.hexagon.dialect import DIALECT
from stages.lib.targets.hexagon.rewrites import suit_the_npu
from stages.lib.targets.shared.kernels import arithmetic, recurrence
from tests.support.hexagon import error, on_both

pytestmark = pytest.mark.usefixtures("compiler")
RANDOM = np.random.RandomState(0)


def run(compute, *, opset=DIALECT.opset, rewritten=True, **feeds):
    """Return the emulator's result, and that of the same graph in float32."""
    op = GraphBuilder()
    inputs = [ir.val(name, ir.DataType.from_numpy(x.dtype), x.shape) for name, x in feeds.items()]
    graph = op.graph(inputs, [op.Identity(compute(op, *inputs))])
    graph.opset_imports[""] = opset
    model = ir.Model(graph, ir_version=11)
    if rewritten:
        suit_the_npu(model)
    (actual,), (expected,), on_cpu = on_both(serialised(model), feeds)
    assert not on_cpu
    return actual, expected


def rows_of_every_size(*shape):
    """Return rows that range from 0.0001 to 10,000, of which the first holds 30,000 and the last is 0."""
    x = (
        RANDOM.uniform(-1, 1, (np.prod(shape[:-1]), shape[-1]))
        * np.logspace(4, -4, np.prod(shape[:-1]))[:, None]
    )
    x[0, 3], x[-1] = 30000, 0
    return x.reshape(shape).astype(np.float16).astype(np.float32)


@pytest.mark.parametrize("shape", [(1, 16, 576), (1, 16, 2, 32), (2, 16, 32), (9, 1, 96)])
@pytest.mark.parametrize(
    ("norm", "opset"), [(DIALECT.kernels["RmsNorm"], DIALECT.opset), (arithmetic.rms_norm, 17)]
)
def test_a_norm_is_right_for_large_and_small_rows(norm, opset, shape):
    x, weight = rows_of_every_size(*shape), RANDOM.uniform(0.5, 2, shape[-1])
    actual, in_float32 = run(lambda op, x: norm(op, x, weight, epsilon=1e-6), opset=opset, x=x)
    expected = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6) * weight
    np.testing.assert_allclose(in_float32, expected, rtol=1e-5)
    assert (np.abs(actual - expected).max(-1) <= 0.004 * np.abs(expected).max(-1)).all()


def test_a_norm_that_squares_its_input_is_wrong_there():
    def plain(op, x):
        return op.Div(x, op.Sqrt(op.Add(op.ReduceMean(op.Mul(x, x), axes=[-1]), 1e-6)))

    assert error(*run(plain, opset=17, x=rows_of_every_size(1, 4, 64))) > 1


@pytest.mark.parametrize(("name", "exact"), [("Exp", np.exp), ("Softplus", lambda x: np.logaddexp(x, 0))])
def test_powers_keep_their_relative_precision_and_vanish_far_below_zero(name, exact):
    x = np.concatenate([-np.logspace(4.8, 1.2, 64), np.linspace(-9, 9, 64)]).astype(np.float16)
    x = x.astype(np.float32).reshape(2, 64)
    actual, in_float32 = run(lambda op, x: DIALECT.rewrites[name](op, x, outputs=1), x=x)
    np.testing.assert_allclose(in_float32, exact(x), rtol=2e-6, atol=1e-30)
    np.testing.assert_allclose(actual, exact(x), rtol=0.004, atol=2e-7)
    assert np.abs(run(lambda op, x: op.emit(name, x), x=x)[0][0]).max() > 1


def test_the_decays_of_a_block_that_forgets_fast_are_right():
    log_decay = RANDOM.uniform(recurrence.FORGOTTEN, 0, (1, 1, recurrence.BLOCK, 1)).astype(np.float32)

    def both(op, x):
        left = recurrence.decays(op, x)
        return op.Concat(left.between, left.since_start, axis=3)

    assert error(*run(both, x=log_decay)) < 0.002


def test_softmax_takes_large_scores_and_masks():
    scores = np.float32([[30000, 29984, -32768, -60000], [-32768] * 4, [1, 2, -32768, -200]])
    assert error(*run(lambda op, x: op.Softmax(x), x=scores)) < 0.003


def test_a_remainder_is_exact_for_large_and_negative_integers():
    x = np.array([[-70001, -1, 0, 5, 2049, 70001, 2**24 + 1, 2**30]])
    for result in run(lambda op, x: op.Mod(x, 7), x=x):
        np.testing.assert_array_equal(result, x % 7)


@pytest.mark.parametrize("batch_dims", [1, 2])
def test_rows_are_gathered_within_a_batch(batch_dims):
    data = RANDOM.randint(-99, 99, (2, 3, 5, 8)[2 - batch_dims :]).astype(np.float32)
    rows = RANDOM.randint(0, 5, (*data.shape[:batch_dims], 4, 1))
    for result in run(lambda op, x, rows: op.GatherND(x, rows, batch_dims=batch_dims), x=data, rows=rows):
        np.testing.assert_allclose(result, np.take_along_axis(data, rows, batch_dims), rtol=1e-6)


@pytest.mark.parametrize(
    "blocks", [Blocks(4, 32), Blocks(4, 32, zero_points=True), Blocks(8, 32, True)], ids=str
)
def test_gathered_experts_are_unpacked_as_they_were_packed(blocks):
    stack = RANDOM.standard_normal((4, 64, 96)).astype(np.float32)
    parts, chosen = blocks.encode(stack), np.array([3, 0, 3])
    weight = Weight(WeightSpec(("stack",), stack.shape, "experts"), blocks)

    def unpacked(op, chosen):
        return dialect._unpacked(op, weight, [op.Gather(part, chosen) for part in parts])

    actual, in_float32 = run(unpacked, chosen=chosen)
    np.testing.assert_array_equal(in_float32, blocks.decode(parts)[chosen].swapaxes(1, 2))
    assert error(actual, in_float32) < 0.002
