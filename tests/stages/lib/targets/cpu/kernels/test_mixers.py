"""Attention, the convolution and the delta rule, against NumPy in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stages.lib.targets.cpu.kernels.operators import (
    assert_close,
    each_instruction_set,
    normal,
    run,
    run_on_any_threads,
    sigmoid,
)

pytestmark = each_instruction_set
ROWS = 3
lengths = st.sampled_from([1, 1, 2, 7, 53])


def real_counts(random, length):
    """The first row is full, and the others are padded by any amount."""
    return np.array([length, *random.integers(length + 1, size=ROWS - 1)])


def rotated(x, cos, sin):
    first, second, rest = np.split(x.astype(float), [len(cos), 2 * len(cos)], -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


@settings(max_examples=80)
@given(
    lengths,
    st.integers(0, 400),
    st.sampled_from([(1, 1), (3, 3), (2, 8), (1, 7), (1, 50)]),
    st.sampled_from([8, 24, 64, 72, 256]),
    st.sampled_from([0, 0, 1, 5, 140]),
    st.sets(st.sampled_from(["halves", "sinks", "softcap", "partly rotated"])),
)
def test_attention(instruction_set, length, past, head_counts, width, window, features):
    random, (kv_heads, group) = np.random.default_rng(past), head_counts
    heads, half = kv_heads * group, width // (4 if "partly rotated" in features else 2)
    softcap, scale = 3.0 if "softcap" in features else 0.0, width**-0.5
    dtype, op_type = (np.float16, "Float16Attention") if "halves" in features else (np.float32, "Attention")
    qkv, angles = (
        normal(random, ROWS, length, heads + 2 * kv_heads, width),
        normal(random, ROWS, length, half),
    )
    counts, starts = real_counts(random, length), np.array([past, past // 2, 0])
    caches = normal(random, 2, ROWS, kv_heads, past + length, width).astype(dtype)
    for row, start in enumerate(starts):
        caches[:, row, :, start:] = np.nan  # An earlier request may have left anything in a slot.
    sinks = normal(random, heads) if "sinks" in features else None

    def attend(columns, caches, starts, counts):
        chunk, turns = qkv[:, columns].reshape(ROWS, -1, qkv[0, 0].size), angles[:, columns]
        positions = (starts + counts - 1).astype(np.int32), counts.astype(np.int32)
        inputs = [chunk, chunk, chunk, *caches, *positions, sinks, np.cos(turns), np.sin(turns)]
        offsets = {"key_offset": heads * width, "value_offset": (heads + kv_heads) * width}
        shape = {"heads": heads, "kv_heads": kv_heads, "window": window, "turned": 2 * half}
        return run_on_any_threads(
            instruction_set, op_type, inputs, caches, scale=scale, softcap=softcap, **offsets, **shape
        )

    actual, keys, values = attend(slice(None), caches, starts, counts)
    expected, written = np.zeros((ROWS, length, kv_heads, group, width)), caches.astype(float)
    for row, column in np.argwhere(np.arange(length) < counts[:, None]):
        turned = rotated(qkv[row, column], np.cos(angles[row, column]), np.sin(angles[row, column]))
        position = starts[row] + column
        written[:, row, :, position] = turned[heads : heads + kv_heads], qkv[row, column, -kv_heads:]
        seen = slice(max(position + 1 - window, 0) if window else 0, position + 1)
        scores = scale * turned[:heads].reshape(kv_heads, group, width) @ keys[row, :, seen].mT.astype(float)
        weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
        unspent = 0 if sinks is None else np.exp(sinks).reshape(kv_heads, group, 1)
        expected[row, column] = weights / (weights.sum(-1, keepdims=True) + unspent) @ values[row, :, seen]
    np.testing.assert_allclose([keys, values], written, rtol=np.finfo(dtype).eps, atol=1e-6)
    assert_close(actual, expected.reshape(ROWS, length, -1))
    decoded, *_ = attend(slice(-1, None), [keys, values], starts + length - 1, np.array([1, 0, 0]))
    np.testing.assert_array_equal(decoded[0, 0], actual[0, -1])


@pytest.mark.parametrize(("last", "count"), [(4, 1), (0, 2), (3, 3)])
def test_a_position_outside_the_cache_is_refused(instruction_set, last, count):
    x, cache = np.ones((1, 2, 8), np.float32), np.ones((1, 1, 4, 8), np.float32)
    inputs = [x, x, x, cache, cache, np.int32([last]), np.int32([count])]
    with pytest.raises(Exception, match="outside the context"):
        run(instruction_set, "Attention", inputs, [cache, cache], heads=1, kv_heads=1)


@settings(max_examples=40)
@given(lengths, st.integers(1, 300), st.integers(1, 8), st.booleans())
def test_a_convolution(instruction_set, length, channels, taps, silu):
    random = np.random.default_rng(channels)
    x, weights = normal(random, ROWS, length, channels), normal(random, channels, 1, taps)
    state, afresh = normal(random, ROWS, taps, channels), random.random(ROWS) < 0.3
    counts = real_counts(random, length)
    newest = np.broadcast_to(counts[:, None, None] + np.arange(taps), (ROWS, channels, taps))
    inputs = [x, weights, state, afresh, newest]
    actual, kept = run_on_any_threads(instruction_set, "Convolution", inputs, [state], silu=int(silu))
    history = np.concatenate([state * ~afresh[:, None, None], x], 1).astype(float)
    expected = sum(history[:, 1 + tap : 1 + tap + length] * weights[:, 0, tap] for tap in range(taps))
    expected *= (np.arange(length) < counts[:, None])[..., None]
    assert_close(actual, expected * sigmoid(expected) if silu else expected)
    np.testing.assert_array_equal(kept, [history[row, n : n + taps] for row, n in enumerate(counts)])


@settings(max_examples=40)
@given(lengths, st.integers(1, 3), st.integers(1, 2), st.integers(1, 130), st.integers(1, 130))
def test_the_delta_rule(instruction_set, length, key_heads, group, key_width, value_width):
    random, heads = np.random.default_rng(key_width), key_heads * group
    queries, keys = normal(random, 2, ROWS, length, key_heads, key_width)
    values, state = (
        normal(random, ROWS, length, heads, value_width),
        normal(random, ROWS, heads, key_width, value_width),
    )
    decay, strength = random.uniform(0.5, 1, (2, ROWS, length, heads)).astype(np.float32)
    keeps_state, is_real = random.random(ROWS) < 0.7, np.arange(length) < real_counts(random, length)[:, None]
    qkv = np.concatenate([part.reshape(ROWS, length, -1) for part in (queries, keys, values)], -1)
    declared = state.reshape(ROWS, heads, value_width, key_width)  # The kernel has a layout of its own.
    inputs = [qkv, np.log(decay), strength, declared, ~keeps_state, is_real]
    actual, kept = run_on_any_threads(instruction_set, "DeltaRule", inputs, [state])

    queries, keys = (
        x / np.sqrt((x.astype(float) ** 2).sum(-1, keepdims=True) + 1e-6) for x in (queries, keys)
    )
    memory, expected = state * keeps_state[:, None, None, None].astype(float), np.zeros(values.shape)
    for row, column, head in np.argwhere(is_real[..., None].repeat(heads, -1)):
        at, query, key = (
            (row, column, head),
            queries[row, column, head // group],
            keys[row, column, head // group],
        )
        memory[row, head] *= decay[at]
        memory[row, head] += np.outer(key, strength[at] * (values[at] - key @ memory[row, head]))
        expected[at] = query @ memory[row, head] / key_width**0.5
    assert_close(actual, expected)
    assert_close(kept.reshape(memory.shape), memory)
