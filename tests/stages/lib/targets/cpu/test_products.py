"""The products and the norm, against NumPy in float64."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.stages.lib.targets.cpu.operators import (
    assert_close,
    each_instruction_set,
    examples,
    normal,
    run,
    run_on_any_threads,
    sigmoid,
)

pytestmark = each_instruction_set
EPSILON = 1e-3
tokens = st.sampled_from([1, 1, 2, 3, 5, 8, 13, 67, 199])


@dataclass(frozen=True)
class Scheme:
    bits: int
    block_size: int = 32
    scales: type = np.float32
    has_zero_points: bool = False
    has_bias: bool = False

    def attributes(self, terms=3):
        return {"bits": self.bits, "block_size": self.block_size, "terms": terms}

    def width(self, least):
        return least if self.bits == 32 else -(-least // self.block_size) * self.block_size

    def draw(self, random, *shape):
        """Return a matrix's four inputs, and the weights and bias that they stand for."""
        *rows, width = shape
        bias = normal(random, *rows) if self.has_bias else None
        offsets = np.zeros(rows) if bias is None else bias
        if self.bits == 32:
            weights = normal(random, *shape) / np.float32(width**0.5)
            return [weights, None, None, bias], weights.astype(float), offsets
        blocks, middle = (*rows, width // self.block_size), 1 << (self.bits - 1)
        values, zero_points = (random.integers(2 * middle, size=size) for size in (shape, blocks))
        scales = (normal(random, *blocks) / middle / width**0.5).astype(self.scales)
        zero = zero_points[..., None] if self.has_zero_points else middle
        weights = (values.reshape(*blocks, -1) - zero) * scales[..., None].astype(float)
        parts = [self.pack(values), scales, self.pack(zero_points) if self.has_zero_points else None, bias]
        return parts, weights.reshape(shape), offsets

    def pack(self, values):
        if self.bits == 4:
            even = np.concatenate([values, np.zeros((*values.shape[:-1], values.shape[-1] % 2), int)], -1)
            values = even[..., ::2] + 16 * even[..., 1::2]
        return values.astype(np.uint8)


schemes = st.builds(
    Scheme,
    st.sampled_from([4, 4, 8, 32]),
    st.sampled_from([16, 32, 32, 64, 128, 256]),
    st.sampled_from([np.float32, np.float16]),
    st.booleans(),
    st.booleans(),
)


def rms_norm(x, weight):
    return x / np.sqrt((x.astype(float) ** 2).mean(-1, keepdims=True) + EPSILON) * weight


def on_the_grid(random, count, width):
    """Return activations that one byte holds exactly, in groups of 16 and of 32."""
    steps = random.integers(-127, 128, (count, width))
    steps[:, ::16] = 127
    sizes = 2.0 ** random.integers(-9, -5, (count, width // 32 + 1)).repeat(32, -1)[:, :width]
    return (steps * sizes).astype(np.float32)


@examples(150)
@given(schemes, tokens, st.integers(1, 70), st.integers(1, 1300), st.sets(st.sampled_from("ngr")))
@example(Scheme(4, 32, np.float16, True), 1, 40, 9000, set())
@example(Scheme(8, 16, np.float32, True), 9, 40, 9000, set())
@example(Scheme(32, has_bias=True), 1, 70, 96, set("ngr"))
def test_a_linear_layer_with_what_is_fused_into_it(instruction_set, scheme, count, outputs, width, fused):
    random, width, is_gated = np.random.default_rng(width), scheme.width(width), "g" in fused
    parts, weights, bias = scheme.draw(random, outputs * (1 + is_gated), width)
    x = normal(random, count, width)
    norm = normal(random, width) if "n" in fused else None
    residual = normal(random, count, outputs) if "r" in fused else None
    expected = (x if norm is None else rms_norm(x, norm)) @ weights.T + bias
    if is_gated:
        gate, up = np.split(expected, 2, -1)
        expected = gate * sigmoid(gate) * up
    if residual is not None:
        expected = residual + 0.25 * expected
    attributes = scheme.attributes() | {"gated": int(is_gated), "alpha": 1.0, "scale": 0.25}

    def multiply(tokens, **changes):
        inputs = [x[tokens], *parts, norm, None if residual is None else residual[tokens]]
        return run_on_any_threads(instruction_set, "Linear", inputs, epsilon=EPSILON, **attributes | changes)

    assert_close(multiply(slice(None)), expected)
    np.testing.assert_array_equal(multiply([0], terms=1), multiply([0, 0], terms=1)[:1])


@examples(150)
@given(schemes, tokens, st.integers(1, 200), st.integers(1, 2500))
@example(Scheme(32), 5, 100, 1056)
@example(Scheme(4, 32, np.float16, True), 2, 100, 2**15)  # The loops for one token take no wider rows.
@example(Scheme(8, 32, np.float32, True), 2, 100, 2**15 + 32)
@example(Scheme(4, 32, np.float16, True), 2, 96, 7 * 32)
@example(Scheme(8, 64, np.float16, True), 2, 96, 3 * 64)
def test_byte_activations_lose_only_their_rounding_and_no_token_sways_another(
    instruction_set, scheme, count, rows, width
):
    random, width = np.random.default_rng(width), scheme.width(width)
    parts, weights, bias = scheme.draw(random, rows, width)
    exact = on_the_grid(random, count, width)
    x = exact if scheme.bits == 32 else exact * np.where(np.arange(width) % 16, np.float32(0.997), 1)
    together = run_on_any_threads(instruction_set, "Linear", [x, *parts], **scheme.attributes(terms=1))
    assert_close(together, exact @ weights.T + bias)
    alone = run_on_any_threads(instruction_set, "Linear", [x[-1:], *parts], **scheme.attributes(terms=1))
    np.testing.assert_array_equal(alone, together[-1:])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block_size", [16, 32])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_every_size_of_tile_gives_the_same_bits(instruction_set, bits, block_size, has_zero_points):
    random, scheme = np.random.default_rng(0), Scheme(bits, block_size, has_zero_points=has_zero_points)
    (parts, weights, _), x = scheme.draw(random, 40, 160), on_the_grid(random, 30, 160)
    together = run(instruction_set, "Linear", [x, *parts], **scheme.attributes(terms=1))
    assert_close(together, x @ weights.T)
    for count in (1, 2, 3, *range(25, 30)):
        some = run(instruction_set, "Linear", [x[-count:], *parts], **scheme.attributes(terms=1))
        np.testing.assert_array_equal(some, together[-count:])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("count", [1, 7, 30])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_bytes_do_not_overflow(instruction_set, bits, count, sign):
    """It takes whole panels of rows to reach the loops for few tokens."""
    values = np.tile(np.array([[0], [255]], np.uint8), (32, 256 * bits // 8))
    inputs = [np.full((count, 256), sign, np.float32), values, np.ones((64, 1), np.float32)]
    actual = run(instruction_set, "Linear", inputs, **Scheme(bits, 256).attributes(terms=1))
    extremes = np.array([-(2.0 ** (bits - 1)), 2 ** (bits - 1) - 1])
    assert_close(actual, np.tile(sign * 256 * extremes, (count, 32)))


@pytest.mark.parametrize("bits", [4, 8, 32])
def test_a_nan_reaches_its_own_token_alone(instruction_set, bits):
    random = np.random.default_rng(0)
    x, (parts, _, _) = normal(random, 3, 64), Scheme(bits).draw(random, 5, 64)
    x[1, 40], x[2] = np.nan, 0
    actual = run(instruction_set, "Linear", [x, *parts], **Scheme(bits).attributes(terms=1))
    assert np.isfinite(actual[0]).all() and np.isnan(actual[1]).all() and not actual[2].any()


@examples(60)
@given(schemes, tokens, st.integers(1, 9), st.integers(1, 300), st.integers(1, 150), st.booleans())
@example(Scheme(32), 8, 4, 96, 64, False)
@example(Scheme(4, has_zero_points=True, has_bias=True), 3, 9, 160, 96, True)
def test_a_mixture_of_experts(instruction_set, scheme, count, experts, width, inner, is_clamped):
    random, width, inner = np.random.default_rng(width), scheme.width(width), scheme.width(inner)
    gate_up_parts, gate_up, gate_up_bias = scheme.draw(random, experts, 2 * inner, width)
    down_parts, down, down_bias = scheme.draw(random, experts, width, inner)
    x, chosen = normal(random, count, width), random.random((count, experts)).argsort()[:, :3]
    routing_weights = normal(random, *chosen.shape)
    alpha, beta, limit = (1.702, 1.0, 0.7) if is_clamped else (1.0, 0.0, None)
    expected = np.zeros((count, width))
    for (token, rank), expert in np.ndenumerate(chosen):
        both = gate_up[expert] @ x[token] + gate_up_bias[expert]
        gate, up = both[::2].clip(None, limit), both[1::2].clip(limit and -limit, limit)
        hidden = gate * sigmoid(alpha * gate) * (up + beta)
        expected[token] += routing_weights[token, rank] * (down[expert] @ hidden + down_bias[expert])

    def mix(tokens, terms=3):
        inputs = [x[tokens], chosen[tokens], routing_weights[tokens], *gate_up_parts, *down_parts]
        attributes = scheme.attributes(terms) | {"alpha": alpha, "beta": beta, "limit": limit}
        return run_on_any_threads(instruction_set, "Experts", inputs, **attributes)

    assert_close(together := mix(slice(None)), expected)
    np.testing.assert_array_equal(mix(slice(1)), together[:1])
    # An expert that has only one token takes other loops. Here some do at first, and then none.
    each = list(range(count))
    np.testing.assert_array_equal(mix(each, terms=1), mix(each * 2, terms=1)[:count])


@examples(30)
@given(tokens, st.integers(1, 300), st.booleans())
def test_a_norm(instruction_set, count, width, is_gated):
    random = np.random.default_rng(width)
    x, weight = normal(random, count, width), normal(random, width)
    gate = 30 * normal(random, count, width) if is_gated else None
    actual = run_on_any_threads(instruction_set, "Norm", [x, weight, gate], epsilon=EPSILON)
    assert_close(actual, rms_norm(x, weight) * (gate * sigmoid(gate) if is_gated else 1))


@pytest.mark.parametrize("part", range(4))
def test_a_matrix_with_a_short_tensor_is_refused(instruction_set, part):
    random, scheme = np.random.default_rng(0), Scheme(4, has_zero_points=True, has_bias=True)
    parts, _, _ = scheme.draw(random, 8, 128)
    parts[part] = parts[part][..., :-1]
    with pytest.raises(Exception, match="do not fit each other"):
        run(instruction_set, "Linear", [normal(random, 1, 128), *parts], **scheme.attributes())


@pytest.mark.parametrize("expert", [-1, 2])
def test_an_expert_that_does_not_exist_is_refused(instruction_set, expert):
    random, scheme = np.random.default_rng(0), Scheme(8)
    matrices = [*scheme.draw(random, 2, 64, 32)[0], *scheme.draw(random, 2, 32, 32)[0]]
    inputs = [normal(random, 1, 32), np.array([[expert]]), normal(random, 1, 1), *matrices]
    with pytest.raises(Exception, match="an expert that does not exist"):
        run(instruction_set, "Experts", inputs, **scheme.attributes())
