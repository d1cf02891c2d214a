"""The scheduler over a toy program, whose logits are a checksum of all that a slot has been fed."""

import numpy as np
import pytest

from stages.errors import StageError
from stages.lib.runtime import scheduler as scheduling
from stages.lib.runtime.generation import metrics
from stages.lib.runtime.results import Metrics
from stages.lib.runtime.sampling import Sampler, Sampling
from stages.lib.runtime.scheduler import Scheduler
from tests.stages.lib.runtime.serving import TURN_END, drain, request, serve, traffic
from tests.stages.lib.runtime.toy import CHUNK, CTX_LEN, LAYOUTS, describe, logits_alone, toy_sequences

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


def started(scheduler, completion):
    scheduler.add([completion])
    while not completion.token_ids:
        scheduler.step()
    return completion


@pytest.mark.parametrize("layout", LAYOUTS, ids=describe)
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.9, 0.8, seed=3)], ids=["greedy", "sampled"])
def test_more_prompts_than_slots_each_give_their_own_tokens(layout, sampling):
    served = completions(STOPS, sampling=sampling)
    outputs = serve(Scheduler(toy_sequences(**layout)), *served)
    assert [output.token_ids for output in outputs] == [alone(each, STOPS) for each in served]


@pytest.mark.parametrize("layout", [*LAYOUTS, {"target": "cpu", "full_batch_size": 5}], ids=describe)
@pytest.mark.parametrize("kinds", KINDS, ids="+".join)
def test_requests_that_join_leave_and_share_prefixes_each_get_their_own_tokens(layout, kinds):
    sequences = toy_sequences(**layout, kinds=kinds)
    scheduler = Scheduler(sequences, [TURN_END])
    scheduler.prefixes.limit = limit = 3 * sequences.snapshot_bytes(CTX_LEN)

    def check_memory():
        assert len(sequences._snapshots._taken) == len(scheduler.prefixes._saved)
        assert scheduler.prefixes.nbytes <= limit

    served = traffic(scheduler, len(describe(layout)) + len(kinds), 24, CTX_LEN, after_step=check_memory)
    for completion in served:
        tokens, expected = completion.wait().token_ids, alone(completion)
        assert tokens == (expected[: len(tokens)] if completion.finish_reason == "cancelled" else expected)
    assert {completion.finish_reason for completion in served} == {"length", "cancelled"}
    assert any(completion.cached_tokens for completion in served)


def test_a_stop_token_ends_an_answer_and_is_part_of_it():
    (whole,) = serve(Scheduler(toy_sequences()), completions()[0])
    stops = [whole.token_ids[2]]
    stopped, ignored, added = serve(
        Scheduler(toy_sequences()),
        completions(stops)[0],
        completions(stops, ignore_stop=True)[0],
        completions(stop_token_ids=stops)[0],
    )
    assert (len(whole.token_ids), whole.finish_reason) == (BUDGETS[0], "length")
    assert (stopped.token_ids, stopped.finish_reason) == (whole.token_ids[:3], "stop")
    assert (ignored, added) == (whole, stopped)


def test_a_stop_string_ends_an_answer_and_is_never_streamed():
    scheduler, updates = Scheduler(toy_sequences()), []
    (whole,) = serve(scheduler, completions()[0])
    first, second, third = whole.token_ids[:3]
    stop = [f" {second} {third}", f"{first} x"]
    (stopped,) = serve(scheduler, completions(stop=stop, on_update=updates.append)[0])
    assert (stopped.token_ids, stopped.text) == ([first, second, third], f"{first}")
    assert [(each.text, each.finish_reason) for each in updates] == [
        ("", None),
        (f"{first}", None),
        ("", "stop"),
    ]
    # The limit releases what was held back as the possible start of a stop string.
    assert serve(scheduler, request(PROMPTS[0], 2, stop=stop))[0].text == f"{first} {second} "


def test_tokens_are_passed_on_before_the_next_step(monkeypatch):
    sequences, events = toy_sequences(), []
    extend, step = sequences.extend, sequences.step
    monkeypatch.setattr(sequences, "extend", lambda *given: events.append("prefill") or extend(*given))
    monkeypatch.setattr(sequences, "step", lambda spans: events.append("step") or step(spans))
    completion = completions(on_update=lambda update: events.append(update.token_id))[1]
    serve(Scheduler(sequences), completion)
    assert events == ["prefill", completion.token_ids[0], "step", completion.token_ids[1]]


@pytest.mark.parametrize("target", ["cpu", "ai100"])
def test_a_long_prefill_lets_a_running_answer_take_a_token_after_each_chunk(target):
    scheduler = Scheduler(toy_sequences(target, full_batch_size=2))
    running = started(scheduler, request([1, 2, 3, 4], 30))
    started(scheduler, request(range(10, 10 + 6 * CHUNK), 1))
    assert len(running.token_ids) == 1 + 6


@pytest.mark.parametrize("slots", [1, 3])
def test_a_call_with_many_prompts_does_not_keep_another_call_waiting(slots):
    scheduler = Scheduler(toy_sequences("cpu", full_batch_size=slots))
    scheduler.add(many := [request([index], 4) for index in range(20)])
    scheduler.step()
    started(scheduler, request([30], 4))
    assert sum(bool(each.token_ids) for each in many) <= slots


def test_the_prompts_of_one_call_are_prefilled_before_they_decode_together():
    sequences = toy_sequences("cpu", batch_size=2)
    serve(Scheduler(sequences), request(range(6), 3), request(range(10, 19), 3))
    assert sequences._decode.shapes == [(1, 4), (1, 2), (1, 4), (1, 4), (1, 1), (2, 1), (2, 1)]


def test_a_cancelled_request_frees_its_slot_or_its_place_before_the_next_run():
    scheduler = Scheduler(sequences := toy_sequences())
    running, queued, last = started(scheduler, request([1, 2], 30)), request([3], 30), request([4], 1)
    scheduler.add([queued, last])
    for completion in (queued, running, running):
        scheduler.cancel(completion)
    assert (scheduler.running, scheduler.waiting) == (0, 1)
    scheduler.step()
    assert [each.finish_reason for each in (running, queued, last)] == ["cancelled", "cancelled", "length"]
    assert sequences._decode.runs == 2


def test_on_the_cpu_idle_slots_between_two_answers_are_not_run_for_long():
    sequences = toy_sequences("cpu", full_batch_size=8)
    served = [request([index], 30 if index in (1, 6) else 2) for index in range(8)]
    outputs = serve(Scheduler(sequences), *served)
    assert [output.token_ids for output in outputs] == [alone(each) for each in served]
    assert [rows for rows, _ in sequences._decode.shapes] == [1] * 8 + [8, 6] + [2] * 27


@pytest.mark.parametrize("layout", [{"target": "cpu"}, {"batch_size": 3}], ids=describe)
def test_log_probabilities_cover_the_answer_and_the_prompt_even_if_it_is_cached(layout):
    scheduler, prompt = Scheduler(toy_sequences(**layout)), PROMPTS[2]
    serve(scheduler, request(prompt, 3))
    sampling = Sampling(2.0, repetition_penalty=3)
    scored, read, other = serve(
        scheduler,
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

    scheduler = Scheduler(toy_sequences("cpu", full_batch_size=3))
    counting, stuck = (request([1], 4, constraint=Counting(n), sampling=Sampling(1.0)) for n in (20, 48))
    unheard, plain = request([2], 4, on_update=listener), request([3], 9)
    scheduler.add([counting, stuck, unheard, plain])
    drain(scheduler)
    assert (counting.wait().token_ids, plain.wait().token_ids) == ([20, 21, 22, 23], alone(plain))
    with pytest.raises(Exception, match="rule out every token"):
        stuck.wait()
    with pytest.raises(BrokenPipeError):
        unheard.wait()


def test_a_run_that_fails_ends_the_running_requests_and_the_queue_goes_on(monkeypatch):
    def fail(feeds, fetch_state):
        sequences._decode.forget_state()
        raise StageError("The card is gone.")

    scheduler = Scheduler(sequences := toy_sequences())
    running, queued = started(scheduler, request(PROMPTS[0], 5)), request(PROMPTS[0], 5)
    scheduler.add([queued])
    with monkeypatch.context() as patch:
        patch.setattr(sequences._decode, "run", fail)
        scheduler.step()
    drain(scheduler)
    with pytest.raises(StageError, match="gone"):
        running.wait()
    assert queued.wait().token_ids == alone(queued)


def timed(monkeypatch, sequences, served):
    """On a clock where tokenizing takes 1 s, a row's prefill 10 s and a decode step 2 s."""
    spent, extend, step = [1], sequences.extend, sequences.step
    monkeypatch.setattr(scheduling, "perf_counter", lambda: sum(spent))
    monkeypatch.setattr(
        sequences, "extend", lambda *given: spent.append(10 * len(given[0])) or extend(*given)
    )
    monkeypatch.setattr(sequences, "step", lambda spans: spent.append(2) or step(spans))
    serve(scheduler := Scheduler(sequences), *served)
    return metrics(served, sum(spent), 1 if scheduler.prefills_singly else sequences.slots)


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
