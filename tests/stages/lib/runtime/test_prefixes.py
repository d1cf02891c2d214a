"""What is reused of earlier requests. The toy program's answers show that it was the right state."""

import numpy as np
import pytest

from stages.lib.runtime.scheduling import prefixes
from stages.lib.runtime.scheduling.batcher import Batcher
from stages.lib.runtime.scheduling.prefixes import MOST_SNAPSHOTS
from stages.lib.runtime.spans import image_span
from tests.stages.lib.runtime.serving import TURN_END, request, serve
from tests.stages.lib.runtime.toy import HIDDEN, VISION, logits_alone, toy_sequences

pytestmark = pytest.mark.usefixtures("small_pages")
DENSE, WINDOWED, HYBRID = ("full",), ("full", "window"), ("full", "recurrent")
SYSTEM, OPENING, THINKING = [*range(10, 19), TURN_END], [8], [9, 9]
every_model = pytest.mark.parametrize("kinds", [DENSE, WINDOWED, HYBRID], ids="+".join)
every_target = pytest.mark.parametrize("target", ["cpu", "ai100", "paged"])


def batcher_of(target="cpu", kinds=DENSE, **shapes):
    return Batcher(toy_sequences(target, kinds=kinds, **shapes), [TURN_END])


def ask(batcher, *prompts, **options):
    outputs = serve(batcher, *(request(prompt, 3, **options) for prompt in prompts))
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = prompt + output.token_ids
        assert output.token_ids == [
            logits_alone(tokens[:n]).argmax() for n in range(len(prompt), len(tokens))
        ]
    return outputs if len(outputs) > 1 else outputs[0]


@every_model
@every_target
@pytest.mark.parametrize("between", [0, 2], ids=["in its slot", "after others"])
@pytest.mark.parametrize("rewritten", [False, True], ids=["appended", "rewritten"])
def test_a_second_turn_prefills_only_what_is_new(target, kinds, between, rewritten):
    batcher, history = batcher_of(target, kinds), [*SYSTEM, 20, 21, TURN_END]
    first = ask(batcher, history + OPENING + THINKING)
    for other in range(between):
        ask(batcher, [30 + other] * 9)
    kept = history + OPENING + ([] if rewritten else THINKING)
    second = ask(batcher, [*kept, *first.token_ids, TURN_END, 22, TURN_END, *OPENING])
    # An answer's last token was never run. State that cannot be rewound was saved after the last message.
    expected = len(kept) + 2 if not rewritten else len(kept) if kinds == DENSE else len(history)
    assert (first.cached_tokens, second.cached_tokens) == (0, expected)


@every_model
@every_target
def test_conversations_share_their_system_prompt(target, kinds):
    batcher = batcher_of(target, kinds, full_batch_size=2)
    outputs = [ask(batcher, [*SYSTEM, question, TURN_END, *OPENING]) for question in (20, 21, 22)]
    assert [output.cached_tokens for output in outputs] == [0, len(SYSTEM), len(SYSTEM)]


@every_model
def test_prompts_that_arrive_together_compute_their_common_start_once(kinds):
    batcher, text = batcher_of(kinds=kinds, full_batch_size=4), list(range(20, 33))
    outputs = ask(batcher, [*text, 1, 2], [*text, 3], [*text, 3], [*text[:6], 4])
    assert [output.cached_tokens for output in outputs] == [0, 13, 13, 6 if kinds == DENSE else 0]


def test_recurrent_state_is_saved_where_two_prompts_were_seen_to_part():
    batcher, text = batcher_of(kinds=HYBRID), list(range(20, 33))
    assert [ask(batcher, [*text, end, 1]).cached_tokens for end in (2, 3, 4)] == [0, 0, len(text)]


def test_a_request_can_decline_to_take_or_to_leave_a_prefix():
    batcher = batcher_of(kinds=HYBRID)
    cached = [
        ask(batcher, SYSTEM + OPENING, reuse_prefix=x).cached_tokens for x in (False, True, False, True)
    ]
    assert cached == [0, 0, 0, len(SYSTEM)]


@every_model
def test_a_prefix_is_reused_only_within_its_scope(kinds):
    batcher = batcher_of(kinds=kinds, full_batch_size=2)
    cached = [ask(batcher, SYSTEM + OPENING, prefix_scope=scope).cached_tokens for scope in "abcabc"]
    assert cached == [0] * 3 + [len(SYSTEM)] * 3


@every_model
@pytest.mark.parametrize("target", ["cpu", "paged"])
@pytest.mark.parametrize("padding", range(8))
def test_a_right_guess_at_a_secret_s_first_token_looks_like_a_wrong_one(monkeypatch, kinds, target, padding):
    monkeypatch.setattr(prefixes, "REUSE_STEP", 8)
    known = [*[20] * padding, TURN_END, *range(10, 20)]

    def probe(guess):
        batcher = batcher_of(target, kinds)
        ask(batcher, [*known, 31, 32, 33, 34, TURN_END])
        return [ask(batcher, [*known, guess, end, 2]).cached_tokens for end in (1, 3, 4)]

    assert probe(31) == probe(30)
    assert probe(31)[-1] == padding + 1 + 8


def test_an_image_is_a_prefix_only_of_prompts_with_the_same_image():
    batcher = batcher_of(vision=True)

    def cached(brightness, grid=(4, 6)):
        embeds = np.full((6, HIDDEN), brightness, np.float32)
        features = {"vision_embeds": embeds, "deepstack_features": np.stack([embeds] * 2)}
        span = image_span([1, 2, *[VISION.image_token_id] * 6, 3, 4], [grid], features, VISION)
        (output,) = serve(batcher, request(span, 1))
        assert output.token_ids == [logits_alone(span.token_ids, span.images.rope, features).argmax()]
        return output.cached_tokens

    assert [cached(1), cached(2), cached(1), cached(1, grid=(6, 4))] == [0, 2, 9, 2]


@every_model
@pytest.mark.parametrize("target", ["cpu", "paged"])
def test_snapshots_stay_within_their_limit_and_the_oldest_go_first(target, kinds):
    batcher = batcher_of(target, kinds)
    allocator, kept = batcher._sequences.allocator, batcher.scheduler.prefixes
    prompts = [[first] * 9 + [TURN_END] for first in range(10, 20)]
    ask(batcher, *prompts[:4])
    kept.set_limit(allocator.kept_bytes)
    for prompt in prompts[4:]:
        ask(batcher, prompt)
        assert kept.limit / 2 < allocator.kept_bytes <= kept.limit
    assert [ask(batcher, [*prompts[n], 1]).cached_tokens for n in (-2, 0)] == [10, 0]
    kept.set_limit(0)
    assert ask(batcher, [*prompts[-2], 1]).cached_tokens == allocator.kept_bytes == 0


def test_the_number_of_snapshots_is_bounded_too():
    batcher = batcher_of()
    for number in range(MOST_SNAPSHOTS + 9):
        serve(batcher, request(divmod(number, 40), 1))
    assert len(batcher._sequences.allocator.snapshots) == MOST_SNAPSHOTS + 1
