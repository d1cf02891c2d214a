import numpy as np
import pytest

from stages.lib.runtime import generation
from stages.lib.runtime.generation import Completion, complete
from stages.lib.runtime.results import Metrics
from stages.lib.runtime.sampling import Sampler, Sampling
from stages.lib.runtime.spans import Span
from tests.stages.lib.runtime.toy import LAYOUTS, describe, logits_alone, toy_sequences

PROMPTS = [list(range(start, start + length)) for start, length in enumerate((9, 1, 14, 4, 6))]
BUDGETS = (7, 2, 1, 12, 5)
STOPS = range(5)


def completions(sampling, on_token=None):
    return [
        Completion(Span(np.array(prompt)), budget, Sampler(sampling, index), on_token)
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
    served = completions(sampling)
    complete(toy_sequences(**layout), served, STOPS, started=0)
    assert [completion.token_ids for completion in served] == [alone(index, sampling) for index in range(5)]


def test_a_stop_token_ends_an_answer_and_is_part_of_it():
    unstopped, stopped = completions(Sampling())[0], completions(Sampling())[0]
    complete(toy_sequences(), [unstopped], (), started=0)
    complete(toy_sequences(), [stopped], {unstopped.token_ids[2]}, started=0)
    assert len(unstopped.token_ids) == BUDGETS[0]
    assert stopped.token_ids == unstopped.token_ids[:3]


def test_tokens_are_passed_on_before_the_next_step(monkeypatch):
    sequences, events = toy_sequences(), []
    extend = sequences.extend
    monkeypatch.setattr(sequences, "extend", lambda spans: events.append("step") or extend(spans))
    completion = completions(Sampling(), events.append)[1]
    complete(sequences, [completion], (), started=0)
    assert events == ["step", completion.token_ids[0], "step", completion.token_ids[1]]


def timed(monkeypatch, sequences, served):
    """On a clock where tokenizing takes 1 s, a row's prefill 10 s and a decode step 2 s."""
    spent, extend = [1], sequences.extend

    def timed_extend(spans):
        spent.append(2 if any(map(sequences.length, spans)) else 10 * len(spans))
        return extend(spans)

    monkeypatch.setattr(generation, "perf_counter", lambda: sum(spent))
    monkeypatch.setattr(sequences, "extend", timed_extend)
    return complete(sequences, served, (), started=0)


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
    served = [completions(Sampling())[index] for index in chosen]
    assert timed(monkeypatch, toy_sequences(**shapes), served) == expected
