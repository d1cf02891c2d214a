"""Products, look-ups and experts give what NumPy does, also where the provider's own QMoE does not."""

import numpy as np
import onnx_ir as ir
import pytest

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.forms import Forms
from stages.lib.ir.interface import WEIGHTS_FILE
from stages.lib.ir.lowering import lower, serialised
from stages.lib.ir.scope import GraphOptions
from stages.lib.ir.weight_spec import KERNELS, WeightSpec
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.schemes import FP16, FP32
from stages.lib.targets.gpu import options, provider
from stages.lib.targets.gpu.dialect import DIALECT
from stages.lib.targets.gpu.widening import widen_activations
from stages.lib.targets.shared.contrib import CONTRIB
from stages.lib.tracing.trace_graph import weight_node

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]
COUNT, K = 12, 2
RANDOM = np.random.default_rng(0)
SEEDED = RANDOM.bit_generator.state


@pytest.fixture(autouse=True)
def reseeded():
    RANDOM.bit_generator.state = SEEDED


def seeded(*shape):
    return RANDOM.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def lowered(folder, scheme, weights, example, compute, rows=None):
    """Return a session of `compute(op, inputs, weights)` with float32 activations, and its largest tensor."""
    op, inputs = GraphBuilder(), [ir.val(n, ir.DataType.from_numpy(x.dtype)) for n, x in example.items()]
    specs = [weight_node(op, WeightSpec((name,), x.shape, "experts")) for name, x in weights.items()]
    result = compute(op, inputs, specs)
    result.name, result.dtype = "logits", ir.DataType.FLOAT
    source = ir.Model(op.graph(inputs, [result]), ir_version=10)
    model, data = lower(source, DIALECT, GraphOptions(lambda specs: scheme, False, Forms(rows=rows)))
    with (folder / WEIGHTS_FILE).open("wb") as file:
        for weight, regions in data.weights.items():
            own = weights[weight.spec.parameters[0]][weight.rows]
            for region, part in zip(regions, scheme.encode(own), strict=True):
                file.seek(region.offset)
                file.write(part.tobytes())
    widen_activations(model)
    largest = max(region.length for regions in data.weights.values() for region in regions)
    return provider.load(serialised(model), folder), largest


def stacks(hidden, inner):
    return {"gate_up": seeded(COUNT, 2 * inner, hidden), "down": seeded(COUNT, hidden, inner)}


def routed(tokens, hidden):
    chosen = np.argsort(RANDOM.random((tokens, COUNT)))[:, :K].copy()
    weights = RANDOM.dirichlet(np.ones(K), tokens).astype(np.float32)
    x = RANDOM.standard_normal((tokens, hidden), np.float32)
    return {"x": x, "chosen": chosen, "weights": weights, "input_ids": np.zeros((1, tokens), np.int64)}


def mixed(scheme, weights, feeds):
    gate_up, down = (scheme.decode(scheme.encode(x))[feeds["chosen"]] for x in weights.values())
    both = np.einsum("th,tkih->tki", feeds["x"], gate_up)
    gate, up = both[..., ::2], both[..., 1::2]
    return np.einsum("tk,tki,tkhi->th", feeds["weights"], gate / (1 + np.exp(-gate)) * up, down)


def experts(op, inputs, specs):
    return op.Experts(*inputs[:3], *specs, domain=KERNELS, k=K, interleaved=1, alpha=1.0, beta=0.0, limit=0.0)


def qmoe_and_truth(folder, hidden, inner, scheme):
    """Check that our form is right for these sizes. Return QMoE's result, the right one, and the choices."""
    weights, feeds = stacks(hidden, inner), routed(24, hidden)
    session, _ = lowered(folder, scheme, weights, feeds, experts)
    expected = mixed(scheme, weights, feeds)
    assert error(session.run(None, feeds)[0], expected) < 1e-5

    logits = np.full((24, COUNT), -1e4, np.float32)
    np.put_along_axis(logits, feeds["chosen"], np.log(feeds["weights"]), axis=1)
    first, second = map(scheme.encode, weights.values())
    settings = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1, "k": K}
    settings |= {"expert_weight_bits": scheme.bits, "block_size": scheme.size, "domain": CONTRIB}
    given = {"x": feeds["x"], "logits": logits}
    qmoe = provider.tiny_graph(given, lambda op, *x: [op.QMoE(*x, *first, None, *second, **settings)])
    return provider.load(qmoe).run(None, given)[0], expected, feeds["chosen"]


def test_qmoe_drops_the_columns_past_a_multiple_of_64(tmp_path):
    actual, expected, _ = qmoe_and_truth(tmp_path, 96, 96, Blocks(4, 32))
    assert error(actual[:, :64], expected[:, :64]) < 1e-5 and not actual[:, 64:].any()


def test_qmoe_misreads_8_bit_experts_past_the_first_that_have_four_tokens(tmp_path):
    actual, expected, chosen = qmoe_and_truth(tmp_path, 64, 96, Blocks(8, 32))
    is_misread = (np.bincount(chosen.ravel())[chosen] >= 4) & (chosen > 0)
    is_wrong = [not error(*pair) < 1e-4 for pair in zip(actual, expected, strict=True)]
    assert any(is_wrong) and is_wrong == is_misread.any(axis=1).tolist()


def test_qmoe_rounds_activations_to_int8_unasked(tmp_path):
    actual, expected, _ = qmoe_and_truth(tmp_path, 128, 128, Blocks(4, 128))
    assert 1e-3 < error(actual, expected) < 0.05


@pytest.mark.parametrize(
    ("scheme", "rows", "limit"),
    [(Blocks(4, 32, zero_points=True), 1, 2**30), (Blocks(4, 32), 2, 60_000), (FP32, 1, 300_000)],
    ids=["an odd number of zero points", "split, for two rows", "floats, split"],
)
def test_a_step_and_a_chunk_of_any_length_mix_the_chosen_experts(tmp_path, monkeypatch, scheme, rows, limit):
    monkeypatch.setattr(options, "LARGEST_BUFFER", limit)
    weights = stacks(64, 96)
    session, largest = lowered(tmp_path, scheme, weights, routed(1, 64), experts, rows)
    assert largest <= limit
    for feeds in (routed(tokens, 64) for tokens in (1, 2, 7)):
        assert error(session.run(None, feeds)[0], mixed(scheme, weights, feeds)) < 1e-5


@pytest.mark.parametrize("scheme", [FP16, Blocks(8, 32, zero_points=True)], ids=str)
def test_a_tied_embedding_that_no_buffer_holds_is_split(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(options, "LARGEST_BUFFER", 2500)
    table, feeds = seeded(101, 64), {"input_ids": np.arange(101)[None]}

    def there_and_back(op, inputs, specs):
        return op.Linear(op.Embedding(*inputs, *specs, domain=KERNELS), *specs, domain=KERNELS)

    session, largest = lowered(tmp_path, scheme, {"table": table}, feeds, there_and_back)
    stored = scheme.decode(scheme.encode(table))
    assert largest * (2 if scheme == FP16 else 1) <= 2500  # fp16 must still fit once it is widened.
    assert error(session.run(None, feeds)[0][0], stored @ stored.T) < 1e-5
