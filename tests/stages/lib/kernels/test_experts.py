"""Every form of the experts gives what a loop over the tokens does, however they are routed."""

import numpy as np
import onnx_ir as ir
import pytest

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.forms import ExpertForm, Forms
from stages.lib.ir.lowering import lower, serialised
from stages.lib.ir.scope import GraphOptions
from stages.lib.ir.weight_spec import KERNELS, WeightSpec
from stages.lib.quantize.schemes import FP32
from stages.lib.targets.ai100.graph.dialect import DIALECT
from stages.lib.targets.shared.host import ort
from stages.lib.tracing.trace_graph import weight_node

COUNT, HIDDEN, INNER, PIECE = 5, 6, 4, 8
FORMS = [ExpertForm("gathered"), ExpertForm("dense"), ExpertForm("packed", PIECE)]
GATE, UP = np.random.default_rng(0).normal(size=(2, COUNT, HIDDEN, INNER)).astype(np.float32)
DOWN = np.random.default_rng(1).normal(size=(COUNT, INNER, HIDDEN)).astype(np.float32)


def session(form, k):
    types = {"x": ir.DataType.FLOAT, "chosen": ir.DataType.INT64, "weights": ir.DataType.FLOAT}
    op, inputs = GraphBuilder(), [ir.val(name, dtype) for name, dtype in types.items()]
    shapes = {"gate_up": (COUNT, 2 * INNER, HIDDEN), "down": (COUNT, HIDDEN, INNER)}
    stacks = [weight_node(op, WeightSpec((name,), shape, "experts")) for name, shape in shapes.items()]
    result = op.Experts(*inputs, *stacks, domain=KERNELS, k=k, interleaved=0, alpha=1.0, beta=0.0, limit=0.0)
    result.name, result.dtype = "logits", ir.DataType.FLOAT
    options = GraphOptions(lambda specs: FP32, slots=False, forms=Forms(experts=form))
    model, _ = lower(ir.Model(op.graph(inputs, [result]), ir_version=10), DIALECT, options)
    for name, values in {"gate_up.T.gate": GATE, "gate_up.T.up": UP, "down.T": DOWN}.items():
        model.graph.initializers[name].const_value = ir.tensor(values, name=name)
    return ort.InferenceSession(serialised(model))


def routings(tokens, k, random):
    yield np.argsort(random.random((tokens, COUNT)))[:, :k]
    for first in (0, COUNT - k):
        yield np.tile(np.arange(first, first + k), (tokens, 1))
    # The most pieces: every expert but the last has one token more than a whole piece.
    yield np.minimum(np.arange(tokens * k) // (PIECE + 1), COUNT - 1).reshape(k, tokens).T


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_no_token_is_dropped_or_given_anothers_result(form, k):
    mix, random = session(form, k), np.random.default_rng(2)
    for tokens in (1, 2, PIECE, 15, 37, 45):
        x, weights = (random.normal(size=(tokens, width)).astype(np.float32) for width in (HIDDEN, k))
        for chosen in routings(tokens, k, random):
            gate, up = (np.einsum("th,tkhi->tki", x, stack[chosen]) for stack in (GATE, UP))
            expected = np.einsum("tk,tki,tkih->th", weights, gate / (1 + np.exp(-gate)) * up, DOWN[chosen])
            (actual,) = mix.run(None, {"x": x, "chosen": chosen.copy(), "weights": weights})
            np.testing.assert_allclose(actual, expected, atol=1e-4)
