import numpy as np
import torch

from stages.lib.ir.weight_spec import WeightSpec
from stages.reference.rounding import as_exported, as_mxfp6


def test_mxfp6_has_three_bits_of_mantissa_under_a_scale_shared_by_32_weights():
    row = torch.zeros(1, 40)
    row[0, :5], row[0, 32] = torch.tensor([15.9, 9.1, 4.3, 0.3, -0.1]), 0.3
    as_mxfp6([WeightSpec(("w",), (1, 40), "matrix")], tables=set()).apply("w", row)
    assert row[0, :5].tolist() == [15, 9, 4.5, 0.25, 0]
    assert row[0, 32] == 0.3125


def test_a_transposed_parameter_is_rounded_along_its_inputs():
    matrix = torch.from_numpy(np.random.RandomState(0).randn(3, 64).astype(np.float32))
    plain, stored = matrix.clone(), matrix.T.contiguous()
    recipes = [
        WeightSpec(("plain",), (3, 64), "matrix"),
        WeightSpec(("stored",), (3, 64), "matrix", transposed=True),
    ]
    rounding = as_exported((recipe, "int4") for recipe in recipes)
    rounding.apply("plain", plain)
    rounding.apply("stored", stored)
    assert torch.equal(stored.T, plain)
    assert not torch.equal(plain, matrix)
