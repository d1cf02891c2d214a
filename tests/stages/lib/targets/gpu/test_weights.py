"""Products, look-ups and experts give what NumPy does."""

from dataclasses import dataclass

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
from stages.lib.tracing.trace_graph import weight_node

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]
K = 2
RANDOM = np.random.default_rng(0)
SEEDED = RANDOM.bit_generator.state


@pytest.fixture(autouse=True)
def reseeded():
    RANDOM.bit_generator.state = SEEDED


def seeded(*shape):
    return RANDOM.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def lowered(folder, scheme, weights, example, compute, rows=None, is_exact=True):
    """Return a session of `compute(op, inputs, weights)`, and its largest tensor. Biases stay float32."""

    def choose(specs):
        return FP32 if specs[0].parameters[0].endswith("bias") else scheme

    op, inputs = GraphBuilder(), [ir.val(n, ir.DataType.from_numpy(x.dtype)) for n, x in example.items()]
    specs = [weight_node(op, WeightSpec((name,), x.shape, "experts")) for name, x in weights.items()]
    result = compute(op, inputs, specs)
    result.name, result.dtype = "logits", ir.DataType.FLOAT
    source = ir.Model(op.graph(inputs, [result]), ir_version=10)
    model, data = lower(source, DIALECT, GraphOptions(choose, False, Forms(rows=rows)))
    with (folder / WEIGHTS_FILE).open("wb") as file:
        for weight, regions in data.weights.items():
            own = weights[weight.spec.parameters[0]][weight.rows]
            for region, part in zip(regions, weight.scheme.encode(own), strict=True):
                file.seek(region.offset)
                file.write(part.tobytes())
    if is_exact:
        widen_activations(model)
    largest = max(region.length for regions in data.weights.values() for region in regions)
    return provider.load(serialised(model), folder), largest


def routed(tokens, hidden, count):
    chosen = np.argsort(RANDOM.random((tokens, count)))[:, :K].copy()
    weights, x = RANDOM.random((tokens, K), np.float32), RANDOM.standard_normal((tokens, hidden), np.float32)
    return {"x": x, "chosen": chosen, "weights": weights}


def silu(x, alpha=1):
    return x / (1 + np.exp(-alpha * x))


GATED = {"interleaved": 1, "alpha": 1.0, "beta": 0.0, "limit": 0.0}
KINDS = {
    "gated": (GATED, lambda x: silu(x[..., ::2]) * x[..., 1::2]),
    "halves": (GATED | {"interleaved": 0}, lambda x: silu(np.split(x, 2, -1)[0]) * np.split(x, 2, -1)[1]),
    "clipped": (
        GATED | {"alpha": 1.7, "beta": 1.0, "limit": 0.8},
        lambda x: silu(x[..., ::2].clip(None, 0.8), 1.7) * (x[..., 1::2].clip(-0.8, 0.8) + 1),
    ),
    "plain": (None, lambda x: x.clip(0) ** 2),
}


@dataclass
class Mixture:
    scheme: object
    kind: str = "gated"
    hidden: int = 96
    inner: int = 96
    count: int = 12
    rows: int = 1
    buffer: int = 2**30
    is_exact: bool = True


CASES = {
    "an odd number of zero points": Mixture(Blocks(4, 32, zero_points=True)),
    "8-bit blocks of 32, as shipped": Mixture(Blocks(8, 32), "clipped", is_exact=False),
    "floats, split, for two rows": Mixture(FP32, "clipped", rows=2, buffer=400_000),
}
MORE_CASES = {
    "zero points, as shipped": Mixture(Blocks(4, 32, zero_points=True), is_exact=False),
    "zero points in blocks of 16": Mixture(Blocks(4, 16, zero_points=True), inner=48),
    "8-bit zero points": Mixture(Blocks(8, 32, zero_points=True), is_exact=False),
    "split, for two rows": Mixture(Blocks(4, 32), rows=2, buffer=60_000),
    "widths that QMoE would round at": Mixture(Blocks(4, 128), "halves", 128, 128),
    "no gate": Mixture(Blocks(8, 32), "plain"),
    "floats with no gate": Mixture(FP16, "plain"),
    "floats in halves": Mixture(FP16, "halves"),
    "more than a workgroup": Mixture(Blocks(4, 32), "clipped", 32, 32, count=260, rows=2),
}


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, id=name) for name, case in CASES.items()),
        *(pytest.param(case, id=name, marks=pytest.mark.exhaustive) for name, case in MORE_CASES.items()),
    ],
)
def test_a_step_and_a_chunk_mix_the_chosen_experts(tmp_path, monkeypatch, case):
    monkeypatch.setattr(options, "LARGEST_BUFFER", case.buffer)
    (settings, activate), count = KINDS[case.kind], case.count
    wide = case.inner * (2 if settings else 1)
    weights = {"up": seeded(count, wide, case.hidden), "down": seeded(count, case.hidden, case.inner)}
    biases = [seeded(count, width) * (case.kind == "clipped") for width in (wide, case.hidden)]

    def experts(op, inputs, specs):
        return op.emit(
            "Experts" if settings else "PlainExperts", *inputs, *specs, domain=KERNELS, k=K, **settings or {}
        )

    vectors = dict(zip(("up_bias", "down_bias"), biases, strict=True)) if case.kind == "clipped" else {}
    example = routed(1, case.hidden, count)
    session, largest = lowered(
        tmp_path, case.scheme, weights | vectors, example, experts, case.rows, case.is_exact
    )
    assert largest <= case.buffer
    up, down = (case.scheme.decode(case.scheme.encode(x)) for x in weights.values())
    for feeds in (routed(tokens, case.hidden, count) for tokens in (1, 2, 24)):
        x, chosen, shares = feeds.values()
        active = activate(np.einsum("th,tkih->tki", x, up[chosen]) + biases[0][chosen])
        results = np.einsum("tki,tkhi->tkh", active, down[chosen]) + biases[1][chosen]
        assert error(session.run(None, feeds)[0], np.einsum("tk,tkh->th", shares, results)) < 1e-5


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
