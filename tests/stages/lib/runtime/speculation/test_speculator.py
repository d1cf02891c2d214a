"""Which guesses are made, over a toy program whose logits are a checksum of all that a slot has been fed."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from stages.errors import StageError
from stages.lib.ir.interface import FINAL_HIDDEN
from stages.lib.runtime.scheduling.batcher import Batcher
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.speculation.drafters import DraftModel
from stages.lib.runtime.speculation.estimates import Costs
from stages.lib.runtime.speculation.guessers import Guess, Lookup
from stages.lib.runtime.speculation.head import DraftHead
from stages.lib.runtime.speculation.speculator import PaddingSpeculator
from tests.stages.lib.runtime.serving import TURN_END, drain, least_budget, request, serve, traffic
from tests.stages.lib.runtime.speculation.guessing import guesses, oracle, speculator
from tests.stages.lib.runtime.test_batcher import KINDS, alone
from tests.stages.lib.runtime.toy import VOCABULARY, PagedToySession, toy_sequences, toy_spec

pytestmark = pytest.mark.usefixtures("small_pages")
RIGHT, MIXED = oracle(alone, 1), oracle(alone, 0.7)


def toy(target="paged", **spec):
    return toy_sequences(target, **{"full_batch_size": 3, "chunk": 9} | spec)


def draft_of(sequences):
    return DraftModel(sequences, VOCABULARY, VOCABULARY, [TURN_END])


@pytest.mark.parametrize("is_tight", [False, True], ids=["roomy", "tight"])
@pytest.mark.parametrize("drafts", [False, True], ids=["oracle", "draft"])
@pytest.mark.parametrize(("target", "kinds"), [("cpu", KINDS[0]), *(("paged", kinds) for kinds in KINDS)])
def test_traffic_that_shares_prefixes_and_runs_short_of_memory(target, kinds, drafts, is_tight):
    budget = least_budget(lambda budget: toy(target, kinds=kinds, budget=budget)) if is_tight else None
    sequences, own = (toy(target, kinds=kinds, budget=budget) for _ in range(2))
    made = speculator(sequences, drafter=draft_of(own)) if drafts else speculator(sequences, [MIXED])
    served = traffic(Batcher(sequences, [TURN_END], made), sequences, seed=5, requests=40)
    for each in served:
        assert each.wait().token_ids == alone(each)[: len(each.token_ids)]
    accepted, checked = guesses(served)
    assert 0 < accepted < checked
    assert not any(map(own.length, range(own.slots)))


@pytest.mark.parametrize("kinds", KINDS[1:3], ids=str)
def test_a_head_follows_requests_that_are_set_aside_and_runs_short_of_memory_itself(kinds):
    def tight(kinds):
        def run(feeds):
            return session.run(feeds) | {FINAL_HIDDEN: feeds["input_ids"][..., None]}

        session, spec = PagedToySession(kinds), toy_spec("cpu", full_batch_size=3, chunk=9, kinds=kinds)
        opened = partial(Sequences, spec, *[SimpleNamespace(run=run, pools=session.pools)] * 2)
        return opened(least_budget(opened))

    sequences, own = tight(kinds), tight(["full"])
    made = speculator(sequences, drafter=DraftHead(own, sequences.runner))
    served = traffic(Batcher(sequences, [TURN_END], made), sequences, seed=5, requests=60)
    for each in served:
        assert each.wait().token_ids == alone(each)[: len(each.token_ids)]
    assert guesses(served)[1] > 50 and own.allocator.used_bytes == 0


def test_right_guesses_spare_runs_up_to_the_end_of_the_context():
    sequences, served = toy(), request([3, 4], 46)
    serve(Batcher(sequences, speculator=speculator(sequences, [RIGHT])), served)
    assert served.token_ids == alone(served)
    assert served.accepted_tokens == served.draft_tokens == 46 - sequences.session.runs > 30


def test_no_guess_crosses_the_original_context_of_longrope():
    spec, session = toy_spec("cpu", chunk=9), PagedToySession(["full"])
    spec = replace(spec, interface=replace(spec.interface, original_context=20))
    sequences = Sequences(spec, session, session, 1 << 24)
    batcher = Batcher(sequences, speculator=speculator(sequences, [RIGHT]))
    batcher.scheduler.add([request([3, 4], 40)])
    lengths = []
    while batcher.scheduler.running or batcher.scheduler.waiting:
        batcher.step()
        lengths.append(sequences.length(0))
    assert lengths[lengths.index(20) + 1] < 20  # It stops there, and starts again.


def looked_up(prompt, answer=(), most=4):
    completion = request(prompt, 99)
    lookup = Lookup(completion)
    completion.token_ids += answer
    return lookup.guess(most)


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ([1, 2, 3], [], []),
        ([1, 2, 3, 4, 5, 6], [1], [2, 3, 4, 5]),
        ([1, 2, 7, 7, 7, 7, 3, 2, 8], [1, 2], [7, 7, 7, 7]),
        ([2, 7, 2, 8, 9, 9, 9], [2], [8, 9, 9, 9]),
        ([5], [1, 2, 1], [2, 1, 2, 1]),
        ([0xD800, 250_000, 0xDC00, 1], [0xD800], [250_000, 0xDC00, 1, 0xD800]),
    ],
    ids=["none", "one token", "longest", "latest", "periodic", "any id"],
)
def test_lookup_continues_the_longest_and_then_the_latest_match(prompt, answer, expected):
    assert [guess.token for guess in looked_up(prompt, answer)] == expected


def test_lookup_trusts_long_matches_and_learns_from_its_own_answer():
    text = [*range(100, 160)]
    assert looked_up(text, text[:1])[0].chance < 0.2 < 0.9 < looked_up(text, text[:30])[0].chance
    always_right = [token for pair in zip(text[:40:2], text[1:40:2], strict=True) for token in (*pair, 0)]
    assert looked_up(text, [*always_right, 150])[0].chance > looked_up(text, [150])[0].chance


def steady(chance):
    class Steady:
        def __init__(self, completion):
            pass

        def guess(self, most):
            return [Guess(0, chance**count) for count in range(1, most + 1)]

    return Steady


def counts_checked(chance, requests, **costs):
    sequences = toy(full_batch_size=8)
    batcher = Batcher(sequences, speculator=speculator(sequences, [steady(chance)], **costs))
    batcher.scheduler.add([request([at], 20) for at in range(requests)])
    batcher.step()
    batcher.step()
    return sum(sequences.session.shapes[-1]) - requests


def test_the_number_of_guesses_follows_acceptance_cost_and_load():
    assert [counts_checked(chance, 1, per_token=0.3) for chance in (0.2, 0.5, 0.8, 0.99)] == [0, 1, 4, 8]
    assert [counts_checked(0.5, 1, per_token=cost) for cost in (0.02, 0.3, 1.5)] == [4, 1, 0]
    assert counts_checked(0.5, 8, per_token=0.3) == 0


def test_with_fixed_shapes_a_step_checks_all_guesses_or_none():
    def checked(chance, step_lengths):
        sequences = toy()
        sequences.runner.step_lengths = step_lengths
        made = speculator(sequences, [steady(chance)], kind=PaddingSpeculator, per_token=0.1)
        serve(Batcher(sequences, speculator=made), request([3], 20))
        return sequences.session.shapes[1][0] - 1

    # The eight further tokens cost 0.73 plain steps, unless every step has them anyway.
    assert [checked(0.4, (1, 9)), checked(0.45, (1, 9)), checked(0.1, (9,))] == [0, 8, 8]


@pytest.mark.parametrize("per_token", [0.05, 1.0])
def test_the_cost_of_a_token_is_measured_through_drift_and_outliers(per_token):
    costs, random = Costs(), np.random.default_rng(0)
    for step, tokens in enumerate(random.integers(1, 10, 400)):
        costs.note_run(
            tokens, (1 + step / 100) * (1 + per_token * tokens) * (9 if random.random() < 0.05 else 1)
        )
    assert costs.per_token == pytest.approx(per_token, rel=0.2)


def test_a_draft_that_is_wrong_is_mostly_left_alone():
    sequences, own = toy(ctx_len=160, kinds=["recurrent"]), toy(ctx_len=160, kinds=["recurrent"])
    run = own.session.run
    own.session.run = lambda feeds: {"logits": -run(feeds)["logits"]}
    made = speculator(sequences, drafter=draft_of(own), per_token=0.3, drafting=0.3)
    serve(Batcher(sequences, speculator=made), served := request([3], 150))
    assert served.accepted_tokens == 0 and 3 < own.session.runs < 30


def test_a_draft_reuses_a_prefix_only_within_its_scope():
    sequences, own = toy(), toy()
    batcher, read = Batcher(sequences, speculator=speculator(sequences, drafter=draft_of(own))), []
    for scope in ("one", "one", "other"):
        own.session.shapes.clear()
        serve(batcher, request(range(10, 30), 8, prefix_scope=scope))
        read.append(own.session.shapes[0])
    assert read == [(9,), (1,), (9,)]


def test_a_failure_among_the_guesses_ends_only_its_own_answer():
    class Failing:
        count = 0

        def mask(self, logits):
            if self.count == 3:
                raise StageError("stuck")

        def accept(self, token):
            self.count += 1

    def listener(update):
        heard.append(update)
        raise OSError("gone" if len(heard) == 1 else "again")

    sequences, heard, told = toy(), [], []
    served = request([3], 20, constraint=Failing(), on_update=told.append), request([4], 20)
    deaf = request([5], 20, on_update=lambda update: len(deaf.token_ids) > 1 and listener(update))
    batcher = Batcher(sequences, speculator=speculator(sequences, [RIGHT]))
    batcher.scheduler.add([*served, deaf])
    drain(batcher)
    assert [update.token_id for update in told] == [*alone(served[0])[:3], None]
    assert [update.finish_reason for update in heard] == [None, "error"]
    assert (str(served[0].error), str(deaf.error)) == ("stuck", "gone")
    assert served[1].wait().token_ids == alone(served[1])
