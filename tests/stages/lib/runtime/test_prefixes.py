"""What is reused of earlier requests. The toy program's answers show that it was the right state."""

import numpy as np
import pytest

from stages.lib.runtime import prefixes
from stages.lib.runtime.prefixes import MOST_SNAPSHOTS
from stages.lib.runtime.scheduler import Scheduler
from stages.lib.runtime.snapshots import footprint
from stages.lib.runtime.spans import image_span
from tests.stages.lib.runtime.serving import TURN_END, request, serve
from tests.stages.lib.runtime.toy import HIDDEN, VISION, logits_alone, toy_sequences

DENSE, WINDOWED, HYBRID = ("full",), ("full", "window"), ("full", "recurrent")
SYSTEM, OPENING, THINKING = [*range(10, 19), TURN_END], [8], [9, 9]
every_model = pytest.mark.parametrize("kinds", [DENSE, WINDOWED, HYBRID], ids="+".join)
every_target = pytest.mark.parametrize("target", ["cpu", "ai100"])


@pytest.fixture(autouse=True)
def pages_of_one_token(monkeypatch):
    monkeypatch.setattr(prefixes, "PAGE", 1)


def scheduler_of(target="cpu", kinds=DENSE, **shapes):
    return Scheduler(toy_sequences(target, kinds=kinds, **shapes), [TURN_END])


def ask(scheduler, *prompts, **options):
    outputs = serve(scheduler, *(request(prompt, 3, **options) for prompt in prompts))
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
    scheduler, history = scheduler_of(target, kinds), [*SYSTEM, 20, 21, TURN_END]
    first = ask(scheduler, history + OPENING + THINKING)
    for other in range(between):
        ask(scheduler, [30 + other] * 9)
    kept = history + OPENING + ([] if rewritten else THINKING)
    second = ask(scheduler, [*kept, *first.token_ids, TURN_END, 22, TURN_END, *OPENING])
    # An answer's last token was never run. State that cannot be rewound was saved after the last message.
    expected = len(kept) + 2 if not rewritten else len(kept) if kinds == DENSE else len(history)
    assert (first.cached_tokens, second.cached_tokens) == (0, expected)


@every_model
@every_target
def test_conversations_share_their_system_prompt(target, kinds):
    scheduler = scheduler_of(target, kinds, full_batch_size=2)
    outputs = [ask(scheduler, [*SYSTEM, question, TURN_END, *OPENING]) for question in (20, 21, 22)]
    assert [output.cached_tokens for output in outputs] == [0, len(SYSTEM), len(SYSTEM)]


@every_model
def test_prompts_that_arrive_together_compute_their_common_start_once(kinds):
    scheduler, text = scheduler_of(kinds=kinds, full_batch_size=4), list(range(20, 33))
    outputs = ask(scheduler, [*text, 1, 2], [*text, 3], [*text, 3], [*text[:6], 4])
    assert [output.cached_tokens for output in outputs] == [0, 13, 13, 6 if kinds == DENSE else 0]


def test_recurrent_state_is_saved_where_two_prompts_were_seen_to_part():
    scheduler, text = scheduler_of(kinds=HYBRID), list(range(20, 33))
    assert [ask(scheduler, [*text, end, 1]).cached_tokens for end in (2, 3, 4)] == [0, 0, len(text)]


def test_a_request_can_decline_to_take_or_to_leave_a_prefix():
    scheduler = scheduler_of(kinds=HYBRID)
    cached = [
        ask(scheduler, SYSTEM + OPENING, reuse_prefix=x).cached_tokens for x in (False, True, False, True)
    ]
    assert cached == [0, 0, 0, len(SYSTEM)]


@every_model
def test_a_prefix_is_reused_only_within_its_scope(kinds):
    scheduler = scheduler_of(kinds=kinds, full_batch_size=2)
    cached = [ask(scheduler, SYSTEM + OPENING, prefix_scope=scope).cached_tokens for scope in "abcabc"]
    assert cached == [0] * 3 + [len(SYSTEM)] * 3


@every_model
@pytest.mark.parametrize("padding", range(8))
def test_a_right_guess_at_a_secret_s_first_token_looks_like_a_wrong_one(monkeypatch, kinds, padding):
    monkeypatch.setattr(prefixes, "PAGE", 8)
    known = [*[20] * padding, TURN_END, *range(10, 20)]

    def probe(guess):
        scheduler = scheduler_of(kinds=kinds)
        ask(scheduler, [*known, 31, 32, 33, 34, TURN_END])
        return [ask(scheduler, [*known, guess, end, 2]).cached_tokens for end in (1, 3, 4)]

    assert probe(31) == probe(30)
    assert probe(31)[-1] == padding + 1 + 8


def test_an_image_is_a_prefix_only_of_prompts_with_the_same_image():
    scheduler = scheduler_of(vision=True)

    def cached(brightness, grid=(4, 6)):
        embeds = np.full((6, HIDDEN), brightness, np.float32)
        features = {"vision_embeds": embeds, "deepstack_features": np.stack([embeds] * 2)}
        span = image_span([1, 2, *[VISION.image_token_id] * 6, 3, 4], [grid], features, VISION)
        (output,) = serve(scheduler, request(span, 1))
        assert output.token_ids == [logits_alone(span.token_ids, span.images.rope, features).argmax()]
        return output.cached_tokens

    assert [cached(1), cached(2), cached(1), cached(1, grid=(6, 4))] == [0, 2, 9, 2]


@every_model
def test_snapshots_stay_within_their_limit_and_the_oldest_go_first(kinds):
    scheduler = scheduler_of(kinds=kinds)
    sequences, prefixes = scheduler._sequences, scheduler.prefixes
    prefixes.set_limit(5 * sequences.snapshot_bytes(12))
    prompts = [[first] * 9 + [TURN_END] for first in range(10, 20)]
    for prompt in prompts:
        ask(scheduler, prompt)
        assert footprint(sequences._snapshots._taken) == prefixes.nbytes <= prefixes.limit
    assert prefixes.nbytes > prefixes.limit / 2
    assert [ask(scheduler, [*prompts[n], 1]).cached_tokens for n in (-2, 0)] == [10, 0]
    prefixes.set_limit(0)
    assert ask(scheduler, [*prompts[-2], 1]).cached_tokens == prefixes.nbytes == 0


def test_the_number_of_snapshots_is_bounded_too():
    scheduler = scheduler_of()
    for number in range(MOST_SNAPSHOTS + 9):
        serve(scheduler, request(divmod(number, 40), 1))
    assert len(scheduler._sequences._snapshots._taken) == MOST_SNAPSHOTS
