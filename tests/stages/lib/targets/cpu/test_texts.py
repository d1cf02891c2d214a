"""The operators for whole texts, against NumPy in float64."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.stages.lib.targets.cpu.operators import (
    assert_close,
    each_instruction_set,
    examples,
    normal,
    run,
    run_on_any_threads,
)

pytestmark = each_instruction_set
text_lengths = st.lists(st.sampled_from([1, 2, 15, 33, 64, 97, 210]), min_size=1, max_size=3)
widths = st.sampled_from([4, 24, 32, 72])


def places_of(lengths):
    return np.concatenate([np.arange(length) for length in lengths])[None]


def each_text(x, lengths):
    return np.split(x.astype(float), np.cumsum(lengths)[:-1])


@examples(60)
@given(
    text_lengths,
    st.sampled_from([(1, 1), (3, 1), (2, 3)]),
    widths,
    st.sampled_from([0, 0, 1, 5, 130]),
    st.booleans(),
    st.booleans(),
)
def test_attention_stays_within_each_text(instruction_set, lengths, counts, width, window, causal, biased):
    random, (kv_heads, group), reach = np.random.default_rng(lengths), counts, max(lengths) - 1
    heads = kv_heads * group
    qkv, bias = (
        normal(random, sum(lengths), heads + 2 * kv_heads, width),
        normal(random, heads, 2 * reach + 1),
    )
    expected = []
    for text in each_text(qkv, lengths):
        query, key, value = np.split(text.swapaxes(0, 1), [heads, heads + kv_heads])
        ages = np.subtract.outer(*[np.arange(len(text))] * 2)
        scores = query @ key.repeat(group, 0).swapaxes(1, 2) * width**-0.5 + biased * bias[:, reach + ages]
        weights = np.exp(scores) * ((abs(ages) < (window or np.inf)) & ((ages >= 0) | (not causal)))
        expected += [*(weights / weights.sum(-1, keepdims=True) @ value.repeat(group, 0)).swapaxes(0, 1)]
    inputs = [*[qkv.reshape(1, len(qkv), -1)] * 3, places_of(lengths), bias if biased else None]
    shape = {"heads": heads, "kv_heads": kv_heads, "key_width": width, "scale": width**-0.5}
    offsets = {"key_offset": heads * width, "value_offset": (heads + kv_heads) * width}
    sight = {"window": window, "causal": int(causal)}
    result = run_on_any_threads(instruction_set, "TextAttention", inputs, **shape, **offsets, **sight)
    assert_close(result, np.reshape(expected, (1, len(qkv), -1)))


POOLINGS = [
    lambda rows, weights: rows[0],
    lambda rows, weights: rows[-1],
    lambda rows, weights: rows.max(0),
    lambda rows, weights: weights @ rows / weights.sum(),
    lambda rows, weights: weights @ rows / weights.sum() ** 0.5,
]


@examples(45)
@given(text_lengths, widths, st.sampled_from(range(len(POOLINGS))))
def test_pooling_counts_only_tokens_that_have_weight(instruction_set, lengths, width, mode):
    random = np.random.default_rng(lengths)
    hidden, weights = normal(random, 1, sum(lengths), width), random.integers(3, size=(1, sum(lengths)))
    expected = [
        POOLINGS[mode](rows[own > 0], own[own > 0]) if own.any() else np.zeros(width)
        for rows, own in zip(each_text(hidden[0], lengths), each_text(weights[0], lengths), strict=True)
    ]
    result = run_on_any_threads(instruction_set, "Pool", [hidden, weights, places_of(lengths)], mode=mode)
    assert_close(result, np.array(expected))


@examples(24)
@given(st.sampled_from([1, 7, 300]), widths, st.booleans())
def test_layer_norm(instruction_set, tokens, width, biased):
    random = np.random.default_rng(tokens)
    x, (weight, bias) = normal(random, 1, tokens, width) + 2, normal(random, 2, width)
    centred = x - x.mean(-1, float, keepdims=True)
    expected = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-3) * weight + biased * bias
    inputs = [x, weight, bias if biased else None]
    assert_close(run_on_any_threads(instruction_set, "LayerNorm", inputs, epsilon=1e-3), expected)


@pytest.mark.parametrize("tanh", [0, 1])
def test_gelu(instruction_set, tanh):
    x = np.concatenate([np.linspace(-9, 9, 5001), [-1e30, -300, 300, 1e30]]).astype(np.float32)
    wide = x.astype(float)
    odd = (
        np.tanh((2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3)) if tanh else [*map(math.erf, wide / 2**0.5)]
    )
    result = run_on_any_threads(instruction_set, "Gelu", [x], mode=tanh)
    np.testing.assert_allclose(result, wide * np.add(odd, 1) / 2, rtol=2e-7, atol=3e-7)


def test_places_that_start_no_text_are_refused(instruction_set):
    hidden, ones = np.ones((1, 3, 8), np.float32), np.ones((1, 3), np.int64)
    with pytest.raises(Exception, match="places do not fit"):
        run(instruction_set, "Pool", [hidden, ones, ones], mode=0)
