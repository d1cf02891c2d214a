"""The updates that adapters add to a linear layer, against NumPy in float64."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.lib.targets.cpu.attaching import UPDATE_FIELDS, in_blocks, table_row
from tests.stages.lib.targets.cpu.operators import (
    assert_close,
    each_instruction_set,
    normal,
    run,
    run_on_any_threads,
    sigmoid,
)
from tests.stages.lib.targets.cpu.test_products import EPSILON, Scheme, rms_norm

pytestmark = each_instruction_set
MATRIX, ADAPTERS = 1, 3


def draw_adapters(random, rows, width, dtype):
    """Return the table and the factors of three matrices, and what each adapter adds to the middle one."""
    table, data, changes = b"", b"", np.zeros((3, 1 + ADAPTERS, rows, width))
    for matrix, adapter in np.ndindex(3, ADAPTERS):
        for first, end in pairwise(sorted({0, int(random.integers(rows)), rows})):
            if random.random() < 0.75:
                rank, scale = int(random.choice([1, 4, 16, 19])), random.normal()
                a = (normal(random, rank, width) / width**0.5).astype(dtype)
                b = (normal(random, end - first, rank) / rank**0.5).astype(dtype)
                table += table_row(
                    matrix, 1 + adapter, first, len(b), rank, a.itemsize, len(data), scale=scale
                )
                data += in_blocks(a) + in_blocks(b)
                changes[matrix, 1 + adapter, first:end] = scale * b.astype(float) @ a
    table = np.frombuffer(table, np.int64).reshape(-1, UPDATE_FIELDS)
    return table, np.frombuffer(data, np.uint8), changes[MATRIX]


@settings(max_examples=60)
@given(
    st.sampled_from([Scheme(32), Scheme(4, has_bias=True)]),
    st.sampled_from([np.float16, np.float32]),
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

    def product(rows):
        own = None if residual is None else residual[rows]
        inputs = [x[rows], *parts, norm, own, np.array([MATRIX]), ids[rows], table, factors]
        settings = {"gated": int(is_gated), "alpha": 1.0, "scale": 1.0, "epsilon": EPSILON}
        return run_on_any_threads(instruction_set, "Linear", inputs, **scheme.attributes(), **settings)

    together = product(slice(None))
    assert_close(together, expected if residual is None else expected + residual)
    np.testing.assert_array_equal(product(slice(-1, None)), together[-1:])


@pytest.mark.parametrize(
    "update",
    [(-1, 4, 1, 4, 0), (1, 4, 1, 4, 0), (0, 4, 0, 4, 0), (0, 4, 1, 3, 0), (0, 4, 1, 4, 1), (0, 4, 5, 4, 0)],
)
def test_an_update_that_does_not_fit_is_an_error(instruction_set, update):
    weights, x = np.ones((4, 4), np.float32), np.ones((1, 4), np.float32)
    factors = np.frombuffer(in_blocks(x) + in_blocks(x.T), np.uint8)
    table = np.frombuffer(table_row(0, 1, *update, scale=1), np.int64)[None]
    inputs = [x, weights, *[None] * 5, np.array([0]), np.array([[1]]), table, factors]
    with pytest.raises(Exception, match="factors do not fit their matrix"):
        run(instruction_set, "Linear", inputs, bits=32)
