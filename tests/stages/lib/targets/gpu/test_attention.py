"""Attention is right at lengths at which the provider's shader for long chunks is not."""

import numpy as np
import pytest

from stages.lib.probes.statistics import relative_error
from stages.lib.targets.gpu import provider
from stages.lib.targets.gpu.lowerings.attention import patch_attention
from stages.lib.targets.gpu.options import LONGEST_CHUNK
from stages.lib.targets.shared.contrib import CONTRIB

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]
WIDTH = 32


def error_of(attend, length, heads):
    """Compare `attend(op, query, key, value)`, which takes [length, heads, width], with NumPy."""
    query, key, value = np.random.default_rng(0).standard_normal((3, length, heads, WIDTH), np.float32)
    feeds = {"query": query, "key": key, "value": value}
    (actual,) = provider.load(provider.tiny_graph(feeds, lambda *given: [attend(*given)])).run(None, feeds)
    powers = np.exp(np.einsum("qhw,khw->hqk", query, key) * WIDTH**-0.5)
    expected = np.einsum("hqk,khw->qhw", powers / powers.sum(-1, keepdims=True), value)
    return relative_error(actual.reshape(length, -1), expected.reshape(length, -1)).max()


def test_the_fused_operator_is_wrong_past_the_longest_chunk(adapter):
    def fused(op, *chunk):
        rows = (op.Reshape(x, [1, -1, WIDTH]) for x in chunk)
        return op.MultiHeadAttention(*rows, domain=CONTRIB, num_heads=1)

    if adapter.kind != "software":
        pytest.skip("the provider gives some vendors' GPUs another shader")
    assert error_of(fused, LONGEST_CHUNK, 1) < 1e-5 < 1e-2 < error_of(fused, LONGEST_CHUNK + 1, 1)


def test_an_image_may_have_more_patches_than_that():
    assert error_of(lambda *given: patch_attention(*given, heads=16, scale=WIDTH**-0.5), 70, 16) < 1e-5
