import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stages.errors import InputError
from stages.lib.runtime.spans import Span, image_span
from tests.stages.lib.runtime.histories import play
from tests.stages.lib.runtime.toy import (
    CHUNK,
    CTX_LEN,
    HIDDEN,
    LAYOUTS,
    VISION,
    WINDOW,
    describe,
    logits_alone,
    toy_sequences,
)

pytestmark = pytest.mark.usefixtures("small_pages")
IMAGE = VISION.image_token_id
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=describe)


def tokens(count, seed=0):
    return np.random.default_rng([count, seed]).integers(0, 40, count)


def features(count, seed):
    random = np.random.default_rng(seed)
    shapes = {"vision_embeds": (count, HIDDEN), "deepstack_features": (2, count, HIDDEN)}
    return {name: random.integers(1, 99, shape).astype(np.float32) for name, shape in shapes.items()}


def with_images(seed):
    """The first image spans chunks, and a whole chunk of text parts it from the second."""
    ids = [*tokens(1 + seed), *[IMAGE] * 6, *tokens(2 * CHUNK), *[IMAGE] * 4, *tokens(CTX_LEN)]
    return image_span(ids, [(4, 6), (4, 4)], features(10, seed), VISION)


def logits_of(span, length):
    return logits_alone(span.token_ids[:length], span.images.rope[:, :length], span.images.features)


@every_layout
@pytest.mark.parametrize(
    "kinds", [("full",), ("full", "window"), ("full", "window", "recurrent")], ids="+".join
)
@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_any_history_gives_the_logits_that_a_sequence_gets_alone(layout, kinds, data):
    def draw_span(pieces, room):
        length = data.draw(st.just(1) | st.integers(2, 3 * CHUNK + 1), "tokens")
        return Span(tokens(min(length, room), data.draw(st.integers(0, 99), "seed")))

    def check(pieces, logits):
        ids = np.concatenate([piece.token_ids for piece in pieces])
        ends = range(len(ids) - len(logits) + 1, len(ids) + 1)
        np.testing.assert_array_equal(logits, [logits_alone(ids[:end]) for end in ends])

    play(data, toy_sequences(**layout, kinds=kinds), draw_span, check)


@every_layout
@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_image_features_and_positions_stay_with_their_tokens_wherever_a_span_is_cut(layout, data):
    prompts = [with_images(seed) for seed in range(3)]

    def prompt_of(pieces):
        return next(prompt for prompt in prompts if prompt.token_ids[0] == pieces[0].token_ids[0])

    def draw_span(pieces, room):
        prompt, start = (
            prompt_of(pieces) if pieces else data.draw(st.sampled_from(prompts)),
            sum(map(len, pieces)),
        )
        return prompt[start : start + data.draw(st.integers(1, min(room, 3 * CHUNK)), "tokens")]

    def check(pieces, logits):
        length = sum(map(len, pieces))
        ends = range(length - len(logits) + 1, length + 1)
        np.testing.assert_array_equal(logits, [logits_of(prompt_of(pieces), end) for end in ends])

    assert len({prompt.token_ids[0] for prompt in prompts}) == len(prompts)
    play(data, toy_sequences(**layout, vision=True), draw_span, check)


def test_a_chunk_ends_before_it_has_more_image_tokens_than_the_program_has_rows_for():
    span = image_span([1, *[IMAGE] * 4, 2, *[IMAGE] * 4, 3], [(4, 4)] * 2, features(8, 0), VISION)
    sequences = toy_sequences(vision=True, chunk=12)
    np.testing.assert_array_equal(sequences.extend({0: span})[0], [logits_of(span, 11)])
    assert sequences.session.runs == 2


def test_a_window_is_rewound_only_until_it_wraps():
    sequences, ids = toy_sequences(kinds=("full", "window")), tokens(WINDOW + 1)
    sequences.extend({0: Span([*ids[:2], *tokens(WINDOW - 2)])})
    sequences.rewind(0, 2)
    np.testing.assert_array_equal(sequences.extend({0: Span(ids[2:])})[0], [logits_alone(ids)])
    with pytest.raises(InputError, match="Restore a snapshot"):
        sequences.rewind(0, 2)


def test_a_later_turn_may_bring_an_image_of_its_own():
    sequences, whole = toy_sequences(vision=True), with_images(0)[:24]
    own = [{name: value[..., rows, :] for name, value in features(10, 0).items()} for rows in np.s_[:6, 6:]]
    sequences.extend({0: image_span(whole.token_ids[:9], [(4, 6)], own[0], VISION)})
    logits = sequences.extend({0: image_span(whole.token_ids[9:], [(4, 4)], own[1], VISION)})
    np.testing.assert_array_equal(logits[0], [logits_of(whole, 24)])


@pytest.mark.parametrize("text", [[IMAGE], [3, IMAGE, 4]])
def test_an_image_token_without_an_image_is_text_even_beside_an_image(text):
    picture = with_images(0)[:9]
    logits = toy_sequences(batch_size=2, vision=True).extend({0: Span(text), 1: picture})
    np.testing.assert_array_equal(logits[0], [logits_alone(text, np.tile(np.arange(len(text)), (3, 1)))])
    np.testing.assert_array_equal(logits[1], [logits_of(picture, 9)])


def test_keys_and_values_are_copied_only_when_their_slot_overwrites_them():
    sequences = toy_sequences()
    sequences.extend({0: Span(tokens(9))})
    snapshot = sequences.snapshot(0)
    sequences.extend({0: Span(tokens(5))})
    sequences.release(0)
    sequences.restore(0, snapshot)
    sequences.extend({0: Span([1])})
    assert sequences.allocator.kept_bytes == 0
    sequences.rewind(0, 8)
    sequences.extend({0: Span([1])})
    assert sequences.allocator.kept_bytes == np.zeros((9, 6)).nbytes


@pytest.mark.parametrize("kinds", [("full", "window"), ("recurrent",)], ids="+".join)
def test_paged_state_drops_tentative_tokens_with_no_second_pass(kinds):
    sequences, ids = toy_sequences("paged", kinds=kinds), tokens(12)
    sequences.extend({0: Span(ids[:8])})
    sequences.extend({0: Span([*ids[8:10], 41, 42], tentative=3)})
    with pytest.raises(InputError, match="Restore a snapshot"):
        sequences.rewind(0, 8)
    sequences.rewind(0, 10)
    np.testing.assert_array_equal(sequences.extend({0: Span(ids[10:])})[0], [logits_alone(ids)])
    assert sequences.session.shapes == [(4,), (4,), (4,), (2,)]


@pytest.mark.parametrize(("target", "runs"), [("paged", 3), ("cpu", 3), ("ai100", 3 * CHUNK)])
def test_every_position_s_logits_take_one_run_a_chunk_where_the_graph_can_give_them(target, runs):
    sequences = toy_sequences(target)
    sequences.extend({0: Span(tokens(3 * CHUNK))}, logits="all")
    assert sequences.session.runs == runs


def test_a_sequence_may_fill_the_context_but_for_the_position_that_padding_writes():
    sequences, ids = toy_sequences(batch_size=2), tokens(CTX_LEN - 1)
    np.testing.assert_array_equal(sequences.extend({0: Span(ids)})[0], [logits_alone(ids)])
    with pytest.raises(InputError, match=f"holds at most {CTX_LEN - 1}"):
        sequences.extend({1: Span([1, 2]), 0: Span([1])})
    assert sequences.length(1) == 0


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda sequences: sequences.extend({1: Span([1])}), "no slot 1"),
        (lambda sequences: sequences.release(-1), "no slot -1"),
        (lambda sequences: sequences.extend({0: Span([])}), "is empty"),
        (lambda sequences: sequences.extend({0: with_images(0)[:9]}), "text only"),
        (lambda sequences: sequences.rewind(0, 4), "cannot be rewound to 4"),
        (lambda sequences: sequences.rewind(0, 2), "Restore a snapshot"),
        (lambda sequences: sequences.restore(0, toy_sequences().snapshot(0)), "another program"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(misuse, message):
    sequences = toy_sequences(kinds=("full", "recurrent"))
    sequences.extend({0: Span([5, 6, 7])})
    with pytest.raises(InputError, match=message):
        misuse(sequences)
    np.testing.assert_array_equal(sequences.extend({0: Span([8])})[0], [logits_alone([5, 6, 7, 8])])
