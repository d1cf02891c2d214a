"""Attention, the convolution and the recurrences, against NumPy in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.lib.ir.paging import PAGE_TOKENS, SpanRow
from stages.lib.parts import MOST_TENTATIVE
from tests.stages.lib.targets.cpu.operators import (
    assert_close,
    each_instruction_set,
    examples,
    normal,
    run,
    run_on_any_threads,
    sigmoid,
)

pytestmark = each_instruction_set
SPANS, OFFSET = 3, 8
lengths = st.sampled_from([1, 1, 2, 7, 53])


def deal(random, length, positions):
    """Return spans in rows of that length. The first is full, and the others are padded by any amount."""
    counts, states = [length, *random.integers(length + 1, size=SPANS - 1)], random.permutation(SPANS)
    return [SpanRow(row * length, counts[row], positions[row], states[row]) for row in range(SPANS)]


def in_pool(entries):
    """Return a pool with other layers' state, here NaN, around each entry, and the entries' offset in it."""
    flat = entries.reshape(len(entries), -1)
    return np.pad(flat, [(0, 0), (OFFSET, OFFSET)], constant_values=np.nan), np.array(OFFSET)


def from_pool(pool, shape):
    assert np.isnan(pool[:, :OFFSET]).all() and np.isnan(pool[:, -OFFSET:]).all()
    return pool[:, OFFSET:-OFFSET].reshape(shape)


def rotated(x, cos, sin):
    first, second, rest = np.split(x.astype(float), [len(cos), 2 * len(cos)], -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


@examples(80)
@given(
    lengths,
    st.integers(0, 400),
    st.sampled_from([(1, 1), (3, 3), (2, 8), (1, 7), (1, 100)]),
    st.sampled_from([8, 24, 64, 72, 256]),
    st.sampled_from([0, 0, 1, 5, 140]),
    st.sets(st.sampled_from(["halves", "sinks", "softcap", "partly rotated", "chunked", "lookahead"])),
)
def test_attention(instruction_set, length, past, head_counts, width, window, features):
    random, (kv_heads, group) = np.random.default_rng(past), head_counts
    heads, half = kv_heads * group, width // (4 if "partly rotated" in features else 2)
    softcap, scale = 3.0 if "softcap" in features else 0.0, width**-0.5
    dtype, listed = np.float16 if "halves" in features else np.float32, (past + length) // PAGE_TOKENS + 1
    qkv = normal(random, SPANS * length, heads + 2 * kv_heads, width)
    angles, spans = normal(random, SPANS * length, half), deal(random, length, [past, past // 2, 0])
    caches = normal(random, 2, SPANS, kv_heads, listed * PAGE_TOKENS, width).astype(dtype)
    for span in spans:
        caches[:, span.state, :, span.position :] = np.nan  # An earlier request may have left anything.
    sinks = normal(random, heads) if "sinks" in features else None

    lookahead = np.zeros(SPANS * length, np.int64)
    for span in spans if "lookahead" in features else ():
        start, stop = np.sort(random.integers(span.first, span.first + span.count + 1, 2))
        lookahead[start:stop] = np.arange(stop - start)[::-1]

    def horizon(position):
        back = position % window if window and "chunked" in features else window - 1
        return max(position - back, 0) if window else 0

    def attend(spans, table, keys, values):
        chunk = qkv.reshape(SPANS, length, -1)
        inputs = [chunk, chunk, chunk, sinks, np.cos(angles), np.sin(angles), np.array(spans), table]
        options = {"heads": heads, "kv_heads": kv_heads, "key_width": width, "turned": 2 * half}
        options |= {"key_offset": heads * width, "value_offset": (heads + kv_heads) * width}
        options |= {
            "window": window,
            "chunked": int("chunked" in features),
            "scale": scale,
            "softcap": softcap,
        }
        states, ahead = (keys[0], values[0]), [lookahead] * ("lookahead" in features)
        result, *states = run_on_any_threads(
            instruction_set, "Attention", [*inputs, *keys, *values, *ahead], states, **options
        )
        return result.reshape(-1, kv_heads, group, width), *states

    actual, keys, values = attend(spans, None, (caches[0], None), (caches[1], None))
    expected, written = np.zeros(actual.shape), caches.astype(float)
    for span in spans:
        for token, position in enumerate(range(span.position, span.position + span.count), span.first):
            turned = rotated(qkv[token], np.cos(angles[token]), np.sin(angles[token]))
            written[:, span.state, :, position] = turned[heads : heads + kv_heads], qkv[token, -kv_heads:]
            seen = span.state, slice(None), slice(horizon(position), position + lookahead[token] + 1)
            scores = scale * turned[:heads].reshape(kv_heads, group, width) @ keys[seen].mT.astype(float)
            weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
            unspent = 0 if sinks is None else np.exp(sinks).reshape(kv_heads, group, 1)
            expected[token] = weights / (weights.sum(-1, keepdims=True) + unspent) @ values[seen]
    np.testing.assert_allclose([keys, values], written, rtol=np.finfo(dtype).eps, atol=1e-6)
    assert_close(actual, expected)

    last = spans[0]._replace(first=length - 1, count=1, position=past + length - 1)
    decoded, *_ = attend([last], None, (keys, None), (values, None))
    np.testing.assert_array_equal(decoded[length - 1], actual[length - 1])

    # The same in shuffled pages, with none listed before a span's horizon.
    order = random.permutation(SPANS * listed)
    table = np.argsort(order).reshape(SPANS, listed)[[span.state for span in spans]]
    for pages, span in zip(table, spans, strict=True):
        pages[: horizon(span.position) // PAGE_TOKENS] = -1

    def paged(cache):
        by_page = cache.reshape(SPANS, kv_heads, listed, PAGE_TOKENS, width).swapaxes(1, 2)
        return in_pool(by_page.reshape(SPANS * listed, -1)[order])

    from_pages = attend(spans, table, *map(paged, caches))
    np.testing.assert_equal(from_pages, (actual, paged(keys)[0], paged(values)[0]))


@pytest.mark.parametrize(
    ("span", "table", "cause"),
    [
        (SpanRow(0, 2, 31), None, "outside the context"),
        (SpanRow(0, 2, 31), [[0]], "outside the context"),
        (SpanRow(0, 1, -1), [[0]], "outside the context"),
        (SpanRow(0, 1, 0, state=1), None, "outside its pool"),
        (SpanRow(0, 2, 31), [[0, 1]], "outside its pool"),
        (SpanRow(0, 1, 32), [[-1, 0]], "outside its pool"),
        (SpanRow(1, 2, 0), [[0]], "do not fit the run's tokens"),
    ],
)
def test_attention_refuses_what_lies_outside_its_memory(instruction_set, span, table, cause):
    x, cache = np.ones((1, 2, 8), np.float32), np.ones((1, 1, PAGE_TOKENS, 8), np.float32)
    inputs = [x, x, x, None, None, None, np.array([span]), table and np.array(table), cache, None, cache]
    with pytest.raises(Exception, match=cause):
        run(instruction_set, "Attention", inputs, heads=1, kv_heads=1, key_width=8)


@pytest.mark.parametrize("lookahead", [[0, 0, 1], [2, 0, 0], [-1, 0, 0], [0, 0]])
def test_attention_refuses_a_lookahead_that_leaves_its_span(instruction_set, lookahead):
    x, cache = np.ones((1, 3, 8), np.float32), np.ones((1, 1, PAGE_TOKENS, 8), np.float32)
    inputs = [x, x, x, None, None, None, np.array([SpanRow(0, 3, 0)]), None, cache, None, cache, None]
    with pytest.raises(Exception, match=r"looks ahead past|do not fit"):
        run(instruction_set, "Attention", [*inputs, np.array(lookahead)], heads=1, kv_heads=1, key_width=8)


def run_recurrent(instruction_set, op_type, inputs, spans, states, token_width, **attributes):
    """Return the result and the new states, which must be the same if some tokens are first tentative."""

    def once(spans, pool, pending):
        given = [*inputs, np.array(spans), pool, offset, pending]
        return run_on_any_threads(instruction_set, op_type, given, [pool, pending], **attributes)

    pool, offset = in_pool(states)
    nothing = np.full((SPANS, MOST_TENTATIVE * token_width), np.nan, np.float32)
    result, after, _ = once(spans, pool, nothing)

    # Each span runs with its last tokens tentative, and then drops some of them and runs those again.
    tried = [span._replace(tentative=min(span.count, MOST_TENTATIVE - row)) for row, span in enumerate(spans)]
    again = []
    for span in tried:
        dropped = (span.tentative + 1) // 2
        kept = span.count - dropped
        again.append(
            SpanRow(span.first + kept, dropped, span.position + kept, span.state, span.tentative - dropped)
        )
    first, *midway = once(tried, pool, nothing)
    second, settled, _ = once(again, *midway)
    np.testing.assert_equal((first, settled), (result, after))
    by_token = [each.reshape(inputs[0].shape[0] * inputs[0].shape[1], -1) for each in (second, result)]
    for span in again:
        np.testing.assert_equal(*(each[span.first : span.first + span.count] for each in by_token))
    return result, from_pool(after, states.shape)


def start_some(spans, states):
    """Return the states that the spans start from, and poison those that a span's position 0 must clear."""
    start = states.astype(float)
    for span in spans:
        if span.count and not span.position:
            start[span.state], states[span.state] = 0, np.inf
    return start


@examples(40)
@given(lengths, st.integers(1, 300), st.integers(1, 8), st.booleans())
def test_a_convolution(instruction_set, length, channels, taps, silu):
    random = np.random.default_rng(channels)
    x, weights = normal(random, SPANS, length, channels), normal(random, channels, 1, taps)
    states, spans = (
        normal(random, SPANS, taps, channels),
        deal(random, length, random.integers(3, size=SPANS)),
    )
    memory, expected = start_some(spans, states), np.zeros(x.shape)
    actual, kept = run_recurrent(
        instruction_set, "Convolution", [x, weights], spans, states, channels, silu=int(silu)
    )
    for row, span in enumerate(spans):
        for column in range(span.count):
            memory[span.state] = np.vstack([memory[span.state, 1:], x[row, column]])
            expected[row, column] = (memory[span.state] * weights[:, 0].T).sum(0)
    assert_close(actual, expected * sigmoid(expected) if silu else expected)
    np.testing.assert_array_equal(kept, memory)


@examples(40)
@given(lengths, st.integers(1, 3), st.integers(1, 2), st.integers(1, 130), st.integers(1, 130), st.booleans())
def test_a_recurrence(instruction_set, length, key_heads, group, key_width, value_width, is_delta):
    random, heads = np.random.default_rng(key_width), key_heads * group
    queries, keys = normal(random, 2, SPANS, length, key_heads, key_width)
    values = normal(random, SPANS, length, heads, value_width)
    states = normal(random, SPANS, heads, key_width, value_width)
    decay, strength = random.uniform(0.5, 1, (2, SPANS, length, heads)).astype(np.float32)
    spans = deal(random, length, random.integers(3, size=SPANS))
    memory, expected = start_some(spans, states), np.zeros(values.shape)
    qkv = np.concatenate([part.reshape(SPANS, length, -1) for part in (queries, keys, values)], -1)
    inputs = [qkv, qkv, qkv, np.log(decay), strength if is_delta else None]
    sizes = {"heads": heads, "kv_heads": key_heads, "key_width": key_width, "value_width": value_width}
    sizes |= {"key_offset": key_heads * key_width, "value_offset": 2 * key_heads * key_width}
    token_width = heads * (2 + key_width + value_width)
    actual, kept = run_recurrent(instruction_set, "Recurrence", inputs, spans, states, token_width, **sizes)

    if is_delta:
        queries, keys = (
            x / np.sqrt((x.astype(float) ** 2).sum(-1, keepdims=True) + 1e-6) for x in (queries, keys)
        )
        queries /= key_width**0.5
    for row, span in enumerate(spans):
        for column, head in np.ndindex(span.count, heads):
            at, state = (row, column, head), memory[span.state, head]
            query, key = queries[row, column, head // group], keys[row, column, head // group]
            state *= decay[at]
            state += np.outer(key, strength[at] * (values[at] - key @ state) if is_delta else values[at])
            expected[at] = query @ state
    assert_close(actual, expected if is_delta else expected.reshape(SPANS, length, -1))
    assert_close(kept, memory)


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        (SpanRow(0, 1, 0, state=2), "outside its pool"),
        (SpanRow(0, 1, 0, state=1, tentative=1), "outside its pool"),
        (SpanRow(0, 1, 0, tentative=2), "too many tentative"),
        (SpanRow(0, 1, 20, replayed=MOST_TENTATIVE + 1), "too many tentative"),
    ],
)
def test_a_recurrent_operator_refuses_what_lies_outside_its_memory(instruction_set, span, cause):
    x, states, pending = (np.ones(shape, np.float32) for shape in [(1, 1, 1), (2, 1), (1, MOST_TENTATIVE)])
    with pytest.raises(Exception, match=cause):
        run(instruction_set, "Convolution", [x, x, np.array([span]), states, None, pending])


@pytest.mark.parametrize(
    ("op_type", "function"),
    [("Cos", np.cos), ("Sin", np.sin), ("Log", np.log), ("Softplus", lambda x: np.logaddexp(0, x))],
)
def test_a_function_of_each_element(instruction_set, op_type, function):
    x = np.geomspace(1e-6, 1e6, 99, dtype=np.float32) * np.float32([[1], [1 if op_type == "Log" else -1]])
    np.testing.assert_allclose(run(instruction_set, op_type, [x]), function(x.astype(float)), 3e-7, 1e-37)
