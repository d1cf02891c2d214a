import onnx_ir as ir
import pytest

from stages.lib.ir.kernel_ops import KERNEL_OPS, node_fault


def node(op_type, inputs, outputs=1, **attributes):
    return ir.node(op_type, [ir.val("x")] * inputs, attributes, num_outputs=outputs, name="it")


@pytest.mark.parametrize(
    "fitting", [node("Linear", 2), node("Linear", 3), node("CausalConv", 2, groups=1, silu=0)]
)
def test_a_node_may_leave_out_what_is_optional(fitting):
    assert node_fault(fitting) is None


@pytest.mark.parametrize(
    "faulty",
    [node("Linear", 1), node("Linear", 4), node("Linear", 2, 2), node("Linear", 2, axis=1), node("Gelu", 1)],
)
def test_a_node_with_other_inputs_outputs_or_attributes_is_told_the_schema(faulty):
    assert f"{faulty.op_type} takes (scope, x" in node_fault(faulty)


def test_an_unknown_op_is_named():
    assert node_fault(node("Softplus", 1)) == "Softplus is no kernel op."


def test_a_kernel_must_work_with_and_without_what_is_optional():
    linear = KERNEL_OPS["Linear"]
    assert linear.fits_lowering(lambda op, x, matrix, bias=None: x)
    assert not linear.fits_lowering(lambda op, x, matrix: x)
    assert not linear.fits_lowering(lambda op, x, matrix, bias: x)
