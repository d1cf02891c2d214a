import numpy as np
import pytest

from stages.errors import InputError
from stages.lib.runtime.rows import Row, image_row
from tests.stages.lib.runtime.toy import (
    CHUNK,
    CTX_LEN,
    HIDDEN,
    LAYOUTS,
    VISION,
    describe,
    logits_alone,
    toy_decoder,
)

IMAGE = VISION.image_token_id
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=describe)


def tokens(count, seed=0):
    return np.random.default_rng([count, seed]).integers(0, 40, count)


def features(count, seed):
    random = np.random.default_rng(seed)
    shapes = {"vision_embeds": (count, HIDDEN), "deepstack_features": (2, count, HIDDEN)}
    return {name: random.integers(1, 99, shape).astype(np.float32) for name, shape in shapes.items()}


@every_layout
@pytest.mark.parametrize("length", [1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK + 1])
def test_each_row_gets_the_logits_that_it_gets_alone(layout, length):
    decoder = toy_decoder(**layout)
    rows = {slot: tokens(length + 5 * slot) for slot in range(decoder.slots)}
    logits = decoder.prefill({slot: Row(row) for slot, row in rows.items()})
    for token in range(3):
        for slot, row in rows.items():
            np.testing.assert_array_equal(logits[slot], logits_alone(row))
        rows = {slot: np.append(row, token) for slot, row in rows.items()}
        logits = decoder.step(dict.fromkeys(rows, token))


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if len(each) > 2], ids=describe)
def test_a_row_outlives_prefills_and_steps_of_other_slots(layout):
    decoder = toy_decoder(**layout)
    decoder.prefill({1: Row(tokens(6))})
    decoder.step({1: 7})
    decoder.prefill({0: Row(tokens(9))})
    decoder.prefill({0: Row(tokens(2))})
    decoder.step({0: 8})
    logits = decoder.step({0: 1, 1: 2})
    np.testing.assert_array_equal(logits[0], logits_alone([*tokens(2), 8, 1]))
    np.testing.assert_array_equal(logits[1], logits_alone([*tokens(6), 7, 2]))


@every_layout
def test_image_features_and_positions_stay_with_their_tokens(layout):
    """The first image spans chunks, and a whole chunk of text parts it from the second."""
    decoder = toy_decoder(**layout, vision=True)
    rows = {}
    for slot in range(decoder.slots):
        ids = [*tokens(1 + slot), *[IMAGE] * 6, *tokens(2 * CHUNK), *[IMAGE] * 4, 5]
        rows[slot] = image_row(ids, [(4, 6), (4, 4)], features(10, slot), VISION)
    first, second = decoder.prefill(rows), decoder.step(dict.fromkeys(rows, IMAGE))
    for slot, row in rows.items():
        np.testing.assert_array_equal(first[slot], logits_alone(row.token_ids, row.rope, row.features))
        rope = np.column_stack([row.rope, np.full(3, row.rope.max() + 1)])
        np.testing.assert_array_equal(second[slot], logits_alone([*row.token_ids, IMAGE], rope, row.features))


def test_an_image_token_without_an_image_is_text():
    logits = toy_decoder(vision=True).prefill({0: Row(np.array([3, IMAGE, 4]))})
    np.testing.assert_array_equal(logits[0], logits_alone([3, IMAGE, 4], np.tile(np.arange(3), (3, 1))))


def test_a_row_may_fill_the_context_but_for_the_place_that_padding_writes():
    decoder = toy_decoder()
    row = tokens(CTX_LEN - 1)
    np.testing.assert_array_equal(decoder.prefill({0: Row(row)})[0], logits_alone(row))
    with pytest.raises(InputError, match=f"must have 1 to {CTX_LEN - 1}"):
        decoder.step({0: 1})


def test_a_slot_that_does_not_exist_is_refused():
    with pytest.raises(InputError, match="no slot 1"):
        toy_decoder().prefill({1: Row(tokens(3))})
