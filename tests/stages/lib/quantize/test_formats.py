import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.formats import FP16, FP32, INT4, INT8, format_of

matrices = arrays(
    np.float32,
    st.tuples(st.integers(1, 3), st.sampled_from([128, 384])),
    elements=st.floats(-64, 64, width=32, allow_subnormal=False),
)


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)


def decode(blocks, shape, parts):
    """By the operator's specification: the low nibble comes first, and the zero is the middle level."""
    layout = blocks.parts(shape).values()
    levels, scales = (part.reshape(dims) for part, (_, dims) in zip(parts, layout, strict=True))
    steps = nibbles(levels) - np.float32(8) if blocks.bits == 4 else levels - np.float32(128)
    return (steps.reshape(*scales.shape, -1) * scales[..., None]).reshape(shape)


@pytest.mark.parametrize("blocks", [INT4, INT8], ids=["int4", "int8"])
@settings(max_examples=60)
@given(matrices)
def test_the_reference_gets_the_values_that_the_stored_bytes_stand_for(blocks, matrix):
    stored = decode(blocks, matrix.shape, blocks.encode(matrix.copy()))
    np.testing.assert_array_equal(stored, blocks.round(matrix.copy()))


@pytest.mark.parametrize("blocks", [INT4, INT8], ids=["int4", "int8"])
@settings(max_examples=60)
@given(matrices)
def test_a_block_is_off_by_no_more_than_its_step_on_average(blocks, matrix):
    error = (blocks.round(matrix.copy()) - matrix).reshape(-1, blocks.size).astype(np.float64)
    step = np.abs(matrix).reshape(-1, blocks.size).max(1) / blocks.middle
    assert (np.sqrt((error**2).mean(1)) <= step + 1e-20).all()


@pytest.mark.parametrize("blocks", [INT4, INT8], ids=["int4", "int8"])
def test_normal_weights_lose_no_more_than_uniform_steps_must(blocks):
    matrix = np.random.RandomState(0).randn(512, 512).astype(np.float32)
    step = np.abs(matrix).reshape(-1, blocks.size).max(1) / blocks.middle
    assert np.square(blocks.round(matrix.copy()) - matrix).mean() < 1.05 * np.square(step).mean() / 12


@pytest.mark.parametrize("blocks", [INT4, INT8], ids=["int4", "int8"])
def test_a_block_alone_is_rounded_as_it_is_among_others(blocks):
    matrix = np.random.RandomState(0).randn(64, blocks.size).astype(np.float32)
    alone = [blocks.round(row[None].copy())[0] for row in matrix]
    np.testing.assert_array_equal(alone, blocks.round(matrix.copy()))


def test_values_beyond_fp16_are_clipped_and_never_infinite():
    assert FP16.round(np.array([1e6, -1e6, 0.5], np.float32)).tolist() == [65504, -65504, 0.5]


def test_tensors_that_steer_a_model_or_fit_no_block_stay_wide():
    assert format_of(WeightSpec(("mlp.gate.weight",), (8, 64), "control"), "int4") == FP32
    assert format_of(WeightSpec(("norm.weight",), (64,)), "int4") == FP32
    assert format_of(WeightSpec(("proj.weight",), (64, 48), "matrix"), "int4") == FP32


def test_both_matrices_of_an_expert_get_one_format():
    for inner, expected in ((48, FP32), (96, Blocks(4, 32)), (192, Blocks(4, 64)), (512, Blocks(4, 128))):
        gate_up = WeightSpec(("experts.gate_up_proj",), (4, 2 * inner, 256), "experts")
        down = WeightSpec(("experts.down_proj",), (4, 256, inner), "experts")
        assert format_of(gate_up, "int4") == format_of(down, "int4") == expected
