from types import SimpleNamespace

import pytest

from stages.errors import InputError, UnsupportedError
from stages.lib.ir.scheme_choice import SchemeChooser
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.precision import Precision
from stages.lib.quantize.schemes import FP16, FP32
from stages.lib.targets.cpu.stock import products

PACKED = Blocks(4, 16, zero_points=True)


def choose(precision, role, *widths, packed=(), demanded=(), holds=products.holds):
    """Choose for matrices of these widths. `packed` and `demanded` give the first few a scheme each."""
    specs = [WeightSpec((f"w{index}",), (8, width), role) for index, width in enumerate(widths)]
    packed, demanded = (dict(zip(specs, each, strict=False)) for each in (packed, demanded))
    source = SimpleNamespace(packed_as=packed.get, demanded=demanded.get)
    return SchemeChooser(Precision(precision), source, holds).choose(specs)


def test_tensors_that_steer_a_model_or_fit_no_block_stay_wide():
    assert (
        choose("int4", "control", 64) == choose("int4", "vector", 64) == choose("int4", "matrix", 40) == FP32
    )


@pytest.mark.parametrize(("inner", "size"), [(400, 16), (96, 32), (192, 64), (512, 128)])
def test_both_matrices_of_an_expert_get_one_scheme(inner, size):
    assert choose("int4", "experts", 256, inner) == Blocks(4, size)


def test_a_packed_source_keeps_its_scheme_where_the_precision_allows_as_many_bits():
    for precision, role in (("int4", "matrix"), ("int4", "sensitive"), ("int8", "matrix")):
        assert choose(precision, role, 128, packed=[PACKED]) == PACKED
    assert choose("int4", "matrix", 128, packed=[Blocks(8, 32)]) == Blocks(4, 128)
    assert choose("fp32", "matrix", 128, packed=[PACKED]) == FP32
    assert choose("fp16", "matrix", 128, packed=[PACKED]) == FP16


def test_a_packed_source_that_the_kernel_cannot_take_is_rounded_like_any_other():
    assert choose("int4", "matrix", 512, packed=[Blocks(4, 512)]) == Blocks(4, 128)
    assert choose("int4", "experts", 128, 128, packed=[PACKED]) == Blocks(4, 128)


def test_a_stage_has_the_last_word():
    assert choose("int4", "matrix", 128, packed=[PACKED], demanded=[Blocks(8, 64)]) == Blocks(8, 64)
    assert choose("int4", "control", 128, demanded=[FP16]) == FP16


def test_a_demand_that_cannot_be_met_is_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"cannot hold w0, .* 4 bits in blocks of 16 with zero points"):
        choose("fp16", "matrix", 128, demanded=[PACKED], holds=lambda role, blocks: False)
    with pytest.raises(UnsupportedError, match="rows of 24"):
        choose("int4", "matrix", 24, demanded=[PACKED])
    with pytest.raises(InputError, match="w0 and w1, so they must be given one scheme"):
        choose("int4", "experts", 128, 128, demanded=[PACKED])
    for precision, role in (("fp32", "matrix"), ("int4", "vector")):
        with pytest.raises(InputError, match="must stay in float32"):
            choose(precision, role, 128, demanded=[FP16])
