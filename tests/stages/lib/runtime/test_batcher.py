"""The batcher over a toy program, whose logits are a checksum of all that a slot has been fed."""

import numpy as np
import pytest

from stages.errors import StageError
from stages.lib.runtime.generation import metrics
from stages.lib.runtime.results import Metrics
from stages.lib.runtime.sampling.sampler import Sampler, Sampling
from stages.lib.runtime.scheduling import batcher as batching
from stages.lib.runtime.scheduling.batcher import Batcher
from tests.stages.lib.runtime.serving import TURN_END, drain, least_budget, request, serve, traffic
from tests.stages.lib.runtime.toy import CHUNK, LAYOUTS, describe, logits_alone, toy_sequences

pytestmark = pytest.mark.usefixtures("small_pages")
PROMPTS = [list(range(start, start + length)) for start, length in enumerate((9, 1, 14, 4, 6))]
BUDGETS = (7, 2, 1, 12, 5)
STOPS = range(5)
KINDS = [("full",), ("full", "window"), ("full", "recurrent"), ("recurrent",)]


def completions(stops=(), **options):
    return [
        request(prompt, budget, index, stops, **options)
        for index, (prompt, budget) in enumerate(zip(PROMPTS, BUDGETS, strict=True))
    ]


def alone(completion, stops=()):
    sampler, new = Sampler(completion.decoding.sampling, completion.index), []
    while len(new) < completion.max_new_tokens and not (new and new[-1] in stops):
        new.append(sampler.choose(logits_alone([*completion.prompt.token_ids, *new])))
    return new


def started(batcher, completion):
    batcher.scheduler.add([completion])
    while not completion.token_ids:
        batcher.step()
    return completion


@pytest.mark.parametrize("layout", LAYOUTS, ids=describe)
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.9, 0.8, seed=3)], ids=["greedy", "sampled"])
def test_more_prompts_than_slots_each_give_their_own_tokens(layout, sampling):
    served = completions(STOPS, sampling=sampling)
    outputs = serve(Batcher(toy_sequences(**layout)), *served)
    assert [output.token_ids for output in outputs] == [alone(each, STOPS) for each in served]


@pytest.mark.parametrize(
    "layout",
    [
        *LAYOUTS,
        *({"target": t, "full_batch_size": 5, "tight": x} for t in ("cpu", "ai100", "paged") for x in (0, 1)),
    ],
    ids=describe,
)
@pytest.mark.parametrize("kinds", KINDS, ids="+".join)
def test_requests_that_join_leave_and_share_prefixes_each_get_their_own_tokens(layout, kinds):
    is_tight, layout = layout.get("tight"), {key: x for key, x in layout.items() if key != "tight"}
    budget = least_budget(lambda budget: toy_sequences(**layout, kinds=kinds, budget=budget))
    sequences = toy_sequences(**layout, kinds=kinds, budget=budget + 4096 if is_tight else None)
    batcher, allocator = Batcher(sequences, [TURN_END]), sequences.allocator
    batcher.scheduler.prefixes.limit = limit = 3 * max(budget, 4096)

    def check_memory():
        assert allocator.kept_bytes <= limit
        assert allocator.used_bytes <= allocator.budget

    served = traffic(batcher, sequences, len(describe(layout)) + len(kinds), 24, after_step=check_memory)
    for completion in served:
        tokens, expected = completion.wait().token_ids, alone(completion)
        assert tokens == (expected[: len(tokens)] if completion.finish_reason == "cancelled" else expected)
    assert {completion.finish_reason for completion in served} == {"length", "cancelled"}
    assert is_tight or any(completion.cached_tokens for completion in served)
    sequences.release_all()
    assert (
        allocator.used_bytes
        == toy_sequences(**layout, kinds=kinds, budget=allocator.budget).allocator.used_bytes
    )


def test_a_stop_token_ends_an_answer_and_is_part_of_it():
    (whole,) = serve(Batcher(toy_sequences()), completions()[0])
    stops = [whole.token_ids[2]]
    stopped, ignored, added = serve(
        Batcher(toy_sequences()),
        completions(stops)[0],
        completions(stops, ignore_stop=True)[0],
        completions(stop_token_ids=stops)[0],
    )
    assert (len(whole.token_ids), whole.finish_reason) == (BUDGETS[0], "length")
    assert (stopped.token_ids, stopped.finish_reason) == (whole.token_ids[:3], "stop")
    assert (ignored, added) == (whole, stopped)


def test_a_stop_string_ends_an_answer_and_is_never_streamed():
    batcher, updates = Batcher(toy_sequences()), []
    (whole,) = serve(batcher, completions()[0])
    first, second, third = whole.token_ids[:3]
    stop = [f" {second} {third}", f"{first} x"]
    (stopped,) = serve(batcher, completions(stop=stop, on_update=updates.append)[0])
    assert (stopped.token_ids, stopped.text) == ([first, second, third], f"{first}")
    assert [(each.text, each.finish_reason) for each in updates] == [
        ("", None),
        (f"{first}", None),
        ("", "stop"),
    ]
    # The limit releases what was held back as the possible start of a stop string.
    assert serve(batcher, request(PROMPTS[0], 2, stop=stop))[0].text == f"{first} {second} "


def test_tokens_are_passed_on_before_the_next_step():
    sequences, runs = toy_sequences(), []
    serve(Batcher(sequences), completions(on_update=lambda update: runs.append(sequences.session.runs))[1])
    assert runs == [1, 2]


def test_a_paged_run_takes_a_prompt_s_chunk_together_with_other_requests_tokens():
    batcher = Batcher(sequences := toy_sequences("paged", full_batch_size=2, chunk=8))
    started(batcher, request([1, 2], 30))
    started(batcher, request(range(10, 20), 1))
    assert sequences.session.shapes == [(2,), (1, 3), (1, 3), (1, 3), (1, 1)]


@pytest.mark.parametrize("target", ["cpu", "ai100"])
def test_a_long_prefill_lets_a_running_answer_take_a_token_after_each_chunk(target):
    batcher = Batcher(toy_sequences(target, full_batch_size=2))
    running = started(batcher, request([1, 2, 3, 4], 30))
    started(batcher, request(range(10, 10 + 6 * CHUNK), 1))
    assert len(running.token_ids) == 1 + 6


def test_the_prompts_of_one_call_are_prefilled_before_they_decode_together():
    sequences = toy_sequences("cpu", batch_size=2)
    serve(Batcher(sequences), request(range(6), 3), request(range(10, 19), 3))
    assert sequences.session.shapes == [(1, 4), (1, 2), (1, 2), (1, 4), (1, 3), (2, 1), (2, 1)]


def test_a_cancelled_request_frees_its_slot_or_its_place_before_the_next_run():
    batcher = Batcher(sequences := toy_sequences())
    running, queued, last = started(batcher, request([1, 2], 30)), request([3], 30), request([4], 1)
    batcher.scheduler.add([queued, last])
    for completion in (queued, running, running):
        batcher.cancel(completion)
    assert (len(batcher.scheduler.running), len(batcher.scheduler.waiting)) == (0, 1)
    batcher.step()
    assert [each.finish_reason for each in (running, queued, last)] == ["cancelled", "cancelled", "length"]
    assert sequences.session.runs == 2


def test_on_the_cpu_idle_slots_between_two_answers_are_not_run_for_long():
    sequences = toy_sequences("cpu", full_batch_size=8)
    served = [request([index], 30 if index in (1, 6) else 2) for index in range(8)]
    outputs = serve(Batcher(sequences), *served)
    assert [output.token_ids for output in outputs] == [alone(each) for each in served]
    assert [rows for rows, _ in sequences.session.shapes] == [1] * 8 + [8, 6] + [2] * 27


@pytest.mark.parametrize(
    "layout", [{"target": "cpu"}, {"target": "paged", "full_batch_size": 3}, {"batch_size": 3}], ids=describe
)
def test_log_probabilities_cover_the_answer_and_the_prompt_even_if_it_is_cached(layout):
    batcher, prompt = Batcher(toy_sequences(**layout)), PROMPTS[2]
    serve(batcher, request(prompt, 3))
    sampling = Sampling(2.0, repetition_penalty=3)
    scored, read, other = serve(
        batcher,
        request(prompt, 3, sampling=sampling, logprobs=2, prompt_logprobs=2),
        request(prompt, 0, prompt_logprobs=2),
        request(prompt, 3),
    )
    tokens = prompt + scored.token_ids
    for length, found in enumerate(scored.prompt_logprobs + scored.logprobs, 1):
        logits = logits_alone(tokens[:length])
        expected = logits - np.log(np.exp(logits).sum())
        assert (found.token_id, found.logprob) == (tokens[length], pytest.approx(expected[tokens[length]]))
        assert found.top == tuple(
            (token, pytest.approx(expected[token])) for token in np.argsort(-logits)[:2]
        )
    assert (length, read.token_ids, read.prompt_logprobs) == (len(tokens) - 1, [], scored.prompt_logprobs)
    assert (other.logprobs, other.prompt_logprobs) == (None, None)


@pytest.mark.parametrize("target", ["cpu", "paged"])
def test_a_prompt_that_is_set_aside_while_it_is_scored_gets_each_token_s_score_once(target):
    batcher = Batcher(toy_sequences(target, full_batch_size=2))
    (expected,) = serve(batcher, request(PROMPTS[2], 2, prompt_logprobs=0))
    batcher.scheduler.add([request([1], 9), scored := request(PROMPTS[2], 2, prompt_logprobs=0)])
    batcher.step()
    batcher.step()
    batcher.scheduler._set_aside(batcher.scheduler.running[1])
    assert 0 < len(scored.prompt_logprobs) < len(PROMPTS[2]) - 1
    drain(batcher)
    assert scored.wait() == expected


class Counting:
    """A constraint that allows only the number after the last."""

    def __init__(self, first):
        self.allowed = first

    def mask(self, logits):
        logits[np.arange(len(logits)) != self.allowed] = -np.inf

    def accept(self, token):
        self.allowed = token + 1


def test_a_constraint_decides_its_own_tokens_and_a_failure_ends_only_its_own_request():
    def listener(update):
        raise BrokenPipeError

    batcher = Batcher(toy_sequences("cpu", full_batch_size=3))
    counting, stuck = (request([1], 4, constraint=Counting(n), sampling=Sampling(1.0)) for n in (20, 48))
    unheard, plain = request([2], 4, on_update=listener), request([3], 9)
    batcher.scheduler.add([counting, stuck, unheard, plain])
    drain(batcher)
    assert (counting.wait().token_ids, plain.wait().token_ids) == ([20, 21, 22, 23], alone(plain))
    with pytest.raises(Exception, match="rule out every token"):
        stuck.wait()
    with pytest.raises(BrokenPipeError):
        unheard.wait()


def test_a_run_that_fails_ends_the_running_requests_and_the_queue_goes_on(monkeypatch):
    def fail(feeds, fetch_state):
        sequences.session.forget_state()
        raise StageError("The card is gone.")

    batcher = Batcher(sequences := toy_sequences())
    running, queued = started(batcher, request(PROMPTS[0], 5)), request(PROMPTS[0], 5)
    batcher.scheduler.add([queued])
    with monkeypatch.context() as patch:
        patch.setattr(sequences.session, "run", fail)
        batcher.step()
    drain(batcher)
    with pytest.raises(StageError, match="gone"):
        running.wait()
    assert queued.wait().token_ids == alone(queued)


def timed(monkeypatch, sequences, served):
    """On a clock where tokenizing takes 1 s, a row's prefill 10 s and a decode step 2 s."""
    spent, run = [1], sequences.runner.run
    monkeypatch.setattr(batching, "perf_counter", lambda: sum(spent))
    monkeypatch.setattr(
        sequences.runner,
        "run",
        lambda spans, wanted: spent.append(10 * len(wanted) or 2) or run(spans, wanted),
    )
    serve(Batcher(sequences), *served)
    return metrics(served, sum(spent), sequences.runner.limits.prompts_at_once)


@pytest.mark.parametrize(
    ("shapes", "chosen", "expected"),
    [
        ({}, [0], Metrics(11, 6 / 12, 6 / 23, 23)),
        ({}, [2], Metrics(11, 0, 0, 11)),
        ({"batch_size": 2}, [0, 4], Metrics(21, 10 / 12, 10 / 33, 33)),
        ({"full_batch_size": 2}, [0, 1, 4], Metrics(31 / 3, 11 / 12, 11 / 43, 43)),
    ],
    ids=["one prompt", "no decode step", "a batch", "continuous batching"],
)
def test_metrics_follow_their_definitions(monkeypatch, shapes, chosen, expected):
    served = [completions()[index] for index in chosen]
    assert timed(monkeypatch, toy_sequences(**shapes, chunk=16), served) == expected
