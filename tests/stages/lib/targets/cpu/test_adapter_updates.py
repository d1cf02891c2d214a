"""The updates that adapters add to a linear layer, against NumPy in float64."""

from io import BytesIO
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.lib.ir.factors import Factor, Factors, Update
from stages.lib.targets.cpu.attaching import lay_out
from tests.stages.lib.targets.cpu.operators import (
    assert_close,
    each_instruction_set,
    examples,
    normal,
    run,
    run_on_any_threads,
    sigmoid,
)
from tests.stages.lib.targets.cpu.test_products import EPSILON, Scheme, rms_norm

pytestmark = each_instruction_set
MATRICES, MATRIX, ADAPTERS = "abc", 1, 3


def laid_out(placed):
    table = lay_out(placed, MATRICES, ADAPTERS, data := BytesIO())
    return table, np.frombuffer(data.getvalue(), np.uint8)


def factors_of(matrix, first_row, a, b, dtype, scale=1.0):
    update = Update("", matrix, 0, first_row, (len(b), a.shape[1]), len(a), scale)
    return Factors(update, Factor.of(a, dtype), Factor.of(b, dtype))


def draw_adapters(random, rows, width, dtype):
    """Return the table and the factors of three matrices, and what each adapter adds to the middle one."""
    placed, changes = [], np.zeros((len(MATRICES), 1 + ADAPTERS, rows, width))
    for matrix, adapter in product(range(len(MATRICES)), range(1, 1 + ADAPTERS)):
        for first, end in pairwise(sorted({0, int(random.integers(rows)), rows})):
            if not placed or random.random() < 0.75:
                rank, scale = int(random.choice([1, 4, 16, 19])), random.normal() / (4 * width) ** 0.5
                a, b = normal(random, rank, width), normal(random, end - first, rank)
                placed.append((adapter, own := factors_of(MATRICES[matrix], first, a, b, dtype, scale)))
                changes[matrix, adapter, first:end] = scale * own.b.floats().astype(float) @ own.a.floats()
    return *laid_out(placed[::-1]), changes[MATRIX]


@examples(60)
@given(
    st.sampled_from([Scheme(32), Scheme(4, has_bias=True)]),
    st.sampled_from(["int8", "float32"]),
    st.sampled_from([(1, 1), (8, 1), (29, 1), (3, 7)]),
    st.integers(1, 70),
    st.integers(1, 700),
    st.sets(st.sampled_from("ngr")),
)
def test_each_token_gets_its_own_adapter_whatever_the_others_have(
    instruction_set, scheme, dtype, batch, outputs, width, fused
):
    random, width, is_gated = np.random.default_rng(width), scheme.width(width), "g" in fused
    parts, weights, bias = scheme.draw(random, outputs * (1 + is_gated), width)
    table, factors, changes = draw_adapters(random, len(weights), width, dtype)
    x, ids = normal(random, *batch, width), random.integers(1 + ADAPTERS, size=(batch[0], 1))
    norm = normal(random, width) if "n" in fused else None
    residual = normal(random, *batch, outputs) if "r" in fused else None
    expected = (x if norm is None else rms_norm(x, norm)) @ (weights + changes[ids[:, 0]]).swapaxes(
        1, 2
    ) + bias
    if is_gated:
        gate, up = np.split(expected, 2, -1)
        expected = gate * sigmoid(gate) * up

    def result(rows):
        own = None if residual is None else residual[rows]
        inputs = [x[rows], *parts, norm, own, np.array([MATRIX]), ids[rows], table, factors]
        settings = {"gated": int(is_gated), "alpha": 1.0, "scale": 1.0, "epsilon": EPSILON}
        return run_on_any_threads(instruction_set, "Linear", inputs, **scheme.attributes(), **settings)

    together = result(slice(None))
    assert_close(together, expected if residual is None else expected + residual)
    np.testing.assert_array_equal(result(slice(-1, None)), together[-1:])


@pytest.mark.parametrize(("field", "value"), [(0, -1), (0, 1), (1, 5), (2, 5), (2, -1), (3, 2), (4, 1)])
def test_an_update_that_does_not_fit_is_an_error(instruction_set, field, value):
    weights, x = np.ones((4, 4), np.float32), np.ones((1, 4), np.float32)
    table, factors = laid_out([(1, factors_of(MATRICES[0], 0, x, x.T, "float32"))])
    table[0, 0, 0, field] = value
    inputs = [x, weights, *[None] * 5, np.array([0]), np.array([[1]]), table, factors]
    with pytest.raises(Exception, match="factors do not fit their matrix"):
        run(instruction_set, "Linear", inputs, bits=32)
