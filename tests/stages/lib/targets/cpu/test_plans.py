"""The small operators of a plan, against ONNX Runtime's own, and how a graph is cut into plans."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes
from onnx import helper, numpy_helper

from stages.lib.targets.cpu.library import OPERATOR_SET
from stages.lib.targets.cpu.own.plans import join_into_plans, operators_of
from tests.stages.lib.targets.cpu.operators import (
    assert_close,
    each_instruction_set,
    examples,
    normal,
    run_nodes,
)

shapes = array_shapes(min_dims=1, max_dims=4, min_side=1, max_side=19)


def node(op_type, inputs, outputs, **attributes):
    return helper.make_node(op_type, inputs.split(), outputs.split(), **attributes)


def ours(op_type, given, result):
    return helper.make_node(op_type, ["", given], [result], domain=OPERATOR_SET)


def constant(name, value):
    return node("Constant", "", name, value=numpy_helper.from_array(np.asarray(value)))


def plans_of(nodes, *outputs):
    graph = helper.make_graph(nodes, "", [], [helper.make_empty_tensor_value_info(name) for name in outputs])
    join_into_plans(graph)
    return [operators_of(each) for each in graph.node if each.op_type != "Constant"]


def compare(instruction_set, tested, x, outputs=None, **constants):
    """Run the nodes in a plan, after an operator of ours. Then give ONNX Runtime the same input."""
    outputs = outputs or {"y": np.float32}
    fixed = [constant(name, value) for name, value in constants.items()]
    nodes = [*fixed, ours("Sin", "given", "x"), *tested]
    assert len(plans_of(nodes, *outputs)) == 1
    x, *actual = run_nodes(instruction_set, nodes, {"given": x}, {"x": np.float32} | outputs, threads=3)
    expected = run_nodes(instruction_set, [*fixed, *tested], {"x": x}, outputs)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


@each_instruction_set
@examples(90)
@given(
    st.sampled_from(["Add", "Sub", "Mul", "Div"]),
    mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=21),
    st.sampled_from(["x other", "other x"]),
)
def test_arithmetic_broadcasts(instruction_set, op_type, drawn, inputs):
    random, (first, second) = np.random.default_rng(0), drawn.input_shapes
    x, other = (np.array(random.uniform(0.5, 2, shape), np.float32) for shape in (first, second))
    compare(instruction_set, [node(op_type, inputs, "y")], x, other=other)


@each_instruction_set
@examples(30)
@given(st.integers(0, 70), st.integers(1, 1100), st.integers(1, 32))
def test_a_router(instruction_set, tokens, experts, k):
    tested = [node("Mul", "x sharpness", "z"), node("Softmax", "z", "y"), node("Sigmoid", "z", "gate")]
    tested.append(node("TopK", "x k", "best chosen"))
    outputs = {"y": np.float32, "gate": np.float32, "best": np.float32, "chosen": np.int64}
    with_ties = normal(np.random.default_rng(experts), tokens, experts).round(1)
    compare(instruction_set, tested, with_ties, outputs, sharpness=np.float32(100), k=[min(k, experts)])


@each_instruction_set
@examples(45)
@given(shapes, st.data())
def test_the_operators_along_an_axis(instruction_set, shape, data):
    random, axis = np.random.default_rng(0), data.draw(st.integers(-len(shape), len(shape) - 1))
    length, cut = shape[axis], data.draw(st.integers(0, shape[axis]))
    indices = random.integers(-length, length, data.draw(st.sampled_from([(), (0,), (5,), (2, 3)])))
    tested = [
        node("Split", "x sizes", "left right", axis=axis),
        node("Gather", "x indices", "picked", axis=axis),
        node("CumSum", "x axis", "sums"),
        node("Reshape", "sums rows", "flat"),
        node("Shape", "x", "shape"),
        node("Reshape", "flat shape", "view"),
        node("Add", "view x", "y"),
    ]
    outputs = dict.fromkeys(["left", "right", "picked", "flat", "y"], np.float32)
    constants = {"sizes": [cut, length - cut], "indices": indices, "axis": axis, "rows": [0, -1]}
    compare(instruction_set, tested, normal(random, *shape), outputs, **constants)


@each_instruction_set
@pytest.mark.parametrize(
    ("op_type", "other", "cause"),
    [
        ("Add", np.float32([1, 2]), "cannot be broadcast"),
        ("Gather", [2], "outside its axis"),
        ("Reshape", [4, -1], "does not fit"),
        ("Split", [3], "do not fit"),
        ("CumSum", 2, "does not have that axis"),
    ],
)
def test_a_step_refuses_what_lies_outside_its_tensor(instruction_set, op_type, other, cause):
    nodes = [constant("other", other), ours("Sin", "given", "x"), node(op_type, "x other", "y")]
    with pytest.raises(Exception, match=cause):
        run_nodes(instruction_set, nodes, {"given": np.ones((2, 3), np.float32)}, {"y": np.float32})


def test_only_a_node_that_the_library_lacks_divides_a_plan():
    branch = helper.make_graph([node("Neg", "b", "inner")], "", [], [])
    nodes = [
        ours("Sin", "x", "a"),
        node("Add", "weight weight", "folded"),
        node("Mul", "a folded", "b"),
        node("If", "flag", "c", then_branch=branch, else_branch=branch),
        node("Softmax", "a", "d", axis=0),
        node("Shape", "a", "shape"),
        node("Mul", "shape shape", "integers"),
        constant("columns", np.int32([1, 0])),
        node("Gather", "a columns", "reordered"),
        ours("Cos", "c", "e"),
        node("Add", "d e", "y"),
    ]
    expected = [["Add"], ["Sin", "Mul", "Shape"], ["If"], ["Softmax"], ["Mul"], ["Gather"], ["Cos", "Add"]]
    assert plans_of(nodes, "y", "integers") == expected
