import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.microscaling import round_to_mxfp6
from stages.lib.quantize.schemes import FP16
from stages.lib.quantize.tolerance import is_within_rounding

BLOCKS = [Blocks(bits, 128, zero_points) for bits in (4, 8) for zero_points in (False, True)]
NORMAL = np.random.RandomState(0).randn(128, 384).astype(np.float32)
matrices = arrays(
    np.float32,
    st.tuples(st.integers(1, 3), st.sampled_from([128, 384])),
    elements=st.floats(-64, 64, width=32),
)


def rounded(scheme, matrix):
    return scheme.decode(scheme.encode(matrix.copy()))


def by_the_specification(blocks, values, scales, zeros=None):
    """Decode as MatMulNBits is specified: the low nibble is first, and the default zero is the middle."""

    def unpack(packed):
        nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
        return (nibbles if blocks.bits == 4 else packed).astype(np.float32)

    zero = 2 ** (blocks.bits - 1) if zeros is None else unpack(zeros)[:, : scales.shape[1], None]
    return ((unpack(values).reshape(*scales.shape, -1) - zero) * scales[..., None]).reshape(len(values), -1)


@pytest.mark.parametrize("blocks", BLOCKS, ids=str)
@settings(max_examples=30)
@given(matrices)
def test_stored_rows_have_their_layout_and_decode_as_the_operator_is_specified(blocks, matrix):
    parts = blocks.encode(matrix.copy())
    assert [(part.dtype, part.shape) for part in parts] == list(blocks.layout(matrix.shape).values())
    np.testing.assert_array_equal(blocks.decode(parts), by_the_specification(blocks, *parts))


@pytest.mark.parametrize("scheme", [*BLOCKS, FP16], ids=str)
@settings(max_examples=60)
@given(matrices, st.sampled_from([1e-33, 1e-6, 1, 1e6]))
def test_whatever_is_rounded_passes_the_check(scheme, matrix, scale):
    matrix = matrix * np.float32(scale)
    assert is_within_rounding(scheme, rounded(scheme, matrix), matrix)


def test_weights_that_must_be_clipped_pass_the_check():
    matrix = np.array([[-8.001, *[8, -7.51] * 63, 8]], np.float32)
    assert is_within_rounding(BLOCKS[0], rounded(BLOCKS[0], matrix), matrix)


@pytest.mark.parametrize("scheme", [*BLOCKS, FP16], ids=str)
def test_one_wrong_block_fails_the_check(scheme):
    right = rounded(scheme, NORMAL)
    block = right[5, :128]
    for wrong in (block * 0, block[::-1], block * 1.25, block + np.nan, rounded(Blocks(4, 128), block) + 0.3):
        stored = right.copy()
        stored[5, :128] = wrong
        assert not is_within_rounding(scheme, stored, NORMAL)


def test_fewer_bits_than_the_scheme_has_fail_the_check():
    assert not is_within_rounding(Blocks(8, 128), rounded(Blocks(4, 128), NORMAL), NORMAL)
    assert not is_within_rounding(FP16, rounded(Blocks(8, 128), NORMAL), NORMAL)


@pytest.mark.parametrize("blocks", BLOCKS, ids=str)
def test_normal_weights_lose_no_more_than_uniform_steps_must(blocks):
    step = np.abs(NORMAL).reshape(-1, blocks.size).max(1) / blocks.middle
    assert np.square(rounded(blocks, NORMAL) - NORMAL).mean() < 1.05 * np.square(step).mean() / 12


def test_nibbles_lose_less_than_with_the_largest_weight_exactly_on_a_step():
    blocks = NORMAL.reshape(-1, 128)
    step = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8
    plain = np.rint(blocks / step).clip(-8, 7) * step
    assert np.square(rounded(BLOCKS[0], blocks) - blocks).sum() < 0.96 * np.square(plain - blocks).sum()


@pytest.mark.parametrize("blocks", BLOCKS, ids=str)
def test_a_block_alone_is_rounded_as_it_is_among_others(blocks):
    matrix = NORMAL[:64, :128]
    np.testing.assert_array_equal([rounded(blocks, row[None])[0] for row in matrix], rounded(blocks, matrix))


def test_values_beyond_fp16_are_clipped_and_never_infinite():
    assert rounded(FP16, np.array([1e6, -1e6, 0.5], np.float32)).tolist() == [65504, -65504, 0.5]


def test_mxfp6_has_three_bits_of_mantissa_under_a_scale_shared_by_32_weights():
    row = np.zeros((1, 40), np.float32)
    row[0, :5], row[0, 32] = [15.9, 9.1, 4.3, 0.3, -0.1], 0.3
    assert round_to_mxfp6(row.T)[[0, 1, 2, 3, 4, 32], 0].tolist() == [15, 9, 4.5, 0.25, 0, 0.3125]


def test_mxfp6_rounds_as_the_e2m3_type_does_ties_included():
    values = NORMAL.astype(np.float16).astype(np.float32)
    blocks = values.reshape(-1, 32, values.shape[1])
    scale = np.exp2(np.floor(np.log2(np.abs(blocks).max(1, keepdims=True))) - 2)
    expected = (blocks / scale).clip(-7.5, 7.5).astype(ml_dtypes.float6_e2m3fn).astype(np.float32) * scale
    assert np.array_equal(round_to_mxfp6(values), expected.reshape(values.shape))
