import numpy as np
import pytest

from stages.lib.runtime import generation
from stages.lib.runtime.generation import Request, serve
from stages.lib.runtime.results import Metrics
from stages.lib.runtime.rows import Row
from stages.lib.runtime.sampling import Sampler, Sampling
from tests.stages.lib.runtime.toy import LAYOUTS, describe, logits_alone, toy_decoder

PROMPTS = [list(range(start, start + length)) for start, length in enumerate((9, 1, 14, 4, 6))]
BUDGETS = (7, 2, 1, 12, 5)
STOPS = range(5)


def requests(sampling, on_token=None):
    return [
        Request(Row(np.array(prompt)), budget, Sampler(sampling, index), on_token)
        for index, (prompt, budget) in enumerate(zip(PROMPTS, BUDGETS, strict=True))
    ]


def alone(index, sampling):
    sampler, new = Sampler(sampling, index), []
    while len(new) < BUDGETS[index] and not (new and new[-1] in STOPS):
        new.append(sampler.choose(logits_alone(PROMPTS[index] + new)))
    return new


@pytest.mark.parametrize("layout", LAYOUTS, ids=describe)
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.9, 0.8, seed=3)], ids=["greedy", "sampled"])
def test_more_prompts_than_slots_each_give_their_own_tokens(layout, sampling):
    served = requests(sampling)
    serve(toy_decoder(**layout), served, STOPS, started=0)
    assert [request.token_ids for request in served] == [alone(index, sampling) for index in range(5)]


def test_a_stop_token_ends_an_answer_and_is_part_of_it():
    unstopped, stopped = requests(Sampling())[0], requests(Sampling())[0]
    serve(toy_decoder(), [unstopped], (), started=0)
    serve(toy_decoder(), [stopped], {unstopped.token_ids[2]}, started=0)
    assert len(unstopped.token_ids) == BUDGETS[0]
    assert stopped.token_ids == unstopped.token_ids[:3]


def test_tokens_are_passed_on_before_the_next_step(monkeypatch):
    decoder, events = toy_decoder(), []
    step = decoder.step
    monkeypatch.setattr(decoder, "step", lambda tokens: events.append("step") or step(tokens))
    request = requests(Sampling(), events.append)[1]
    serve(decoder, [request], (), started=0)
    assert events == [request.token_ids[0], "step", request.token_ids[1]]


def timed(monkeypatch, decoder, served):
    """On a clock where tokenizing takes 1 s, a row's prefill 10 s and a decode step 2 s."""
    spent = [1]
    prefill, step = decoder.prefill, decoder.step
    monkeypatch.setattr(generation, "perf_counter", lambda: sum(spent))
    monkeypatch.setattr(decoder, "prefill", lambda rows: spent.append(10 * len(rows)) or prefill(rows))
    monkeypatch.setattr(decoder, "step", lambda tokens: spent.append(2) or step(tokens))
    return serve(decoder, served, (), started=0)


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
    served = [requests(Sampling())[index] for index in chosen]
    assert timed(monkeypatch, toy_decoder(**shapes), served) == expected
