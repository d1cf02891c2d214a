"""Pins the faults and limits of the provider that the lowerings avoid. Each test fails once it is mended."""

from pathlib import Path

import numpy as np
import pytest

from stages.lib.probes.statistics import relative_error
from stages.lib.quantize.blocks import Blocks
from stages.lib.targets.gpu import provider
from stages.lib.targets.gpu.guard import SPANS_SEGMENTS
from stages.lib.targets.gpu.options import FUSED_QUERIES, SMALLEST_BINDING
from stages.lib.targets.shared.contrib import CONTRIB

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]


@pytest.fixture
def lavapipe(adapter):
    if adapter.kind != "software" or adapter.binding_bytes != SMALLEST_BINDING:
        pytest.skip("the provider gives other adapters other shaders and larger bindings")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def computed(compute, **feeds):
    graph = provider.tiny_graph(
        {name: x.dtype for name, x in feeds.items()}, lambda *given: [compute(*given)]
    )
    return provider.load(graph).run(None, feeds)[0]


def test_fused_attention_is_wrong_from_32_queries_on(lavapipe):
    """The shader for long chunks declares its sums inside the loop over keys, and they are zeroed only once.

    So each block of scores has the last block's weights added. By the provider's source, NVIDIA's and Apple's
    GPUs take a form without those sums, but a program must suit any adapter.
    """

    def error(length):
        query, key, value = normal(3, 1, length, 32)
        actual = computed(
            lambda op, *chunk: op.MultiHeadAttention(*chunk, domain=CONTRIB, num_heads=1),
            q=query,
            k=key,
            v=value,
        )
        powers = np.exp(query[0] @ key[0].T / 32**0.5)
        return relative_error(actual[0], powers / powers.sum(-1, keepdims=True) @ value[0]).max()

    assert error(FUSED_QUERIES) < 1e-5 < 1e-2 < error(FUSED_QUERIES + 1)


def qmoe_errors(width, scheme, tokens, expert):
    """Return the error of each token that QMoE sends through one of two experts."""
    stacks, x = (
        [scheme.encode(each / width**0.5) for each in normal(2, 2, width, width)],
        normal(tokens, width),
    )
    (up, down), route = (
        (scheme.decode(each)[expert] for each in stacks),
        np.eye(2, dtype="f4")[[expert] * tokens],
    )
    zero_points = [each[2] if scheme.zero_points else None for each in stacks]
    settings = {"expert_weight_bits": scheme.bits, "block_size": scheme.size, "activation_type": "relu"}

    def qmoe(op, *given):
        matrices = *stacks[0][:2], None, *stacks[1][:2], *[None] * 4, *zero_points
        return op.QMoE(*given, *matrices, domain=CONTRIB, k=1, normalize_routing_weights=1, **settings)

    return relative_error(computed(qmoe, x=x, route=route), (x @ up.T).clip(0) @ down.T)


def test_qmoe_misreads_8_bit_blocks_of_32_past_the_first_expert():
    """The tiled product adds the expert's offset to a column before it checks that against the row's length.

    So from four tokens on it takes all the weights to be out of bounds, and reads zeros.
    """
    scheme = Blocks(8, 32)
    assert (
        qmoe_errors(96, scheme, 4, expert=0).max() < 1e-5 < 0.5 < qmoe_errors(96, scheme, 4, expert=1).min()
    )


def test_qmoe_rounds_activations_to_int8_unasked_but_not_in_blocks_of_16(lavapipe):
    long, short = (qmoe_errors(128, Blocks(4, size), 2, expert=1).max() for size in (128, 16))
    assert short < 1e-5 < 1e-3 < long < 0.05


def test_qmoe_takes_no_zero_points_for_one_token():
    with pytest.raises(Exception, match="zero points on the optimized single-token path"):
        qmoe_errors(32, Blocks(4, 16, zero_points=True), 1, expert=0)


def test_qmoe_reads_back_even_one_token_if_it_is_given_routing_weights(monkeypatch, capfd):
    """A captured step would then replay the experts of the token that it was recorded with."""
    provider._device()
    monkeypatch.setattr(provider, "_FATAL_ONLY", 1)
    matrix = *Blocks(4, 32).encode(normal(2, 32, 32)), None

    def is_indirect(weighs):
        def qmoe(op, x, route):
            inputs = x, route, *matrix, *matrix, *[None] * 6, route if weighs else None
            return op.QMoE(*inputs, domain=CONTRIB, k=1, block_size=32, activation_type="relu")

        computed(qmoe, x=normal(1, 32), route=normal(1, 2))
        return "QmoeGate1Token" in capfd.readouterr().err

    assert is_indirect(weighs=False) and not is_indirect(weighs=True)


def test_qmoe_ranks_the_experts_by_a_bubble_sort():
    """That only costs time, so it is found in the shaders' text. Without it, no decode step need copy."""
    from onnxruntime_ep_webgpu import get_library_path

    assert b"for (var j = 0u; j < workgroup_size_x - 1u - i; j++)" in Path(get_library_path()).read_bytes()


WIDTH = 4096
NARROW = normal(WIDTH, 32) / 64
EVEN = np.arange(WIDTH) % 2 == 0
PACKED = Blocks(8, 32).encode(NARROW)
WRONG = {
    "Softmax": (lambda op, x: op.Softmax(x), lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
    "Where": (lambda op, x: op.Where(EVEN, x, 0.0), lambda x: np.where(EVEN, x, 0)),
}
RIGHT = {
    "Add Sub Mul Div": (
        lambda op, x: op.Div(op.Mul(op.Sub(op.Add(x, x), 1.0), 3.0), 2.0),
        lambda x: 3 * x - 1.5,
    ),
    "Cast": (lambda op, x: op.to_float(op.Neg(op.Cast(op.Mul(x, 9.0), to=6))), lambda x: -np.trunc(9 * x)),
    "Concat Slice": (
        lambda op, x: op.Concat(op.cut(x, 1, 4), op.cut(x, 1, 0, 4), axis=1),
        lambda x: np.roll(x, -4, 1),
    ),
    "Gather": (lambda op, x: op.Gather(x, np.arange(WIDTH)[::-1].copy(), axis=1), lambda x: x[:, ::-1]),
    "Transpose": (lambda op, x: op.Transpose(op.Mul(op.Transpose(x), 2.0)), lambda x: 2 * x),
    "Reshape Squeeze Unsqueeze": (
        lambda op, x: op.Squeeze(op.Mul(op.Unsqueeze(op.Reshape(x, [-1, WIDTH]), [0]), 2.0), [0]),
        lambda x: 2 * x,
    ),
    "Gemm": (lambda op, x: op.Gemm(op.Gemm(x, NARROW), NARROW, transB=1), lambda x: x @ NARROW @ NARROW.T),
    "MatMul": (
        lambda op, x: op.MatMul(op.MatMul(x, NARROW), NARROW.T.copy()),
        lambda x: x @ NARROW @ NARROW.T,
    ),
    "MatMulNBits": (
        lambda op, x: op.MatMulNBits(
            op.cut(x, 1, 0, 32),
            PACKED[0][:, None],
            PACKED[1],
            domain=CONTRIB,
            N=WIDTH,
            K=32,
            bits=8,
            block_size=32,
        ),
        lambda x: x[:, :32] @ Blocks(8, 32).decode(PACKED).T,
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", WRONG | RIGHT)
def test_only_some_shaders_reach_past_one_binding(lavapipe, name):
    assert {each for names in RIGHT for each in names.split()} == SPANS_SEGMENTS
    (compute, expect), x = (WRONG | RIGHT)[name], normal(SMALLEST_BINDING // 4 // WIDTH + 16, WIDTH)
    first, last = relative_error(computed(compute, x=x)[[0, -1]], expect(x[[0, -1]]))
    assert first < 1e-4 and (last < 1e-4) == (name in RIGHT)
