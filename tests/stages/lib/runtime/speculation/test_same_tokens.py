"""Every method gives the tokens and log-probabilities that no method does, on real miniatures."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from stages.lib.runtime.sampling.grammar import GrammarCompiler
from stages.lib.runtime.sampling.sampler import Sampling
from stages.lib.runtime.scheduling.batcher import Batcher
from stages.lib.runtime.spans import Span
from stages.lib.runtime.speculation.drafters import DraftModel
from stages.lib.runtime.speculation.guessers import Forced, Lookup
from tests.stages.lib.runtime.serving import drain, request, serve
from tests.stages.lib.runtime.speculation.guessing import FixedCosts, guesses, oracle, speculator
from tests.stages.lib.targets.cpu.operators import needs_our_kernels

pytestmark = needs_our_kernels
MODELS = {
    "dense": "model=llama",
    "windowed": "model=gemma2 precision=int4",
    "hybrid": "model=qwen3_5_moe model.vision=false precision=int4",
}
GRAMMAR = 'start: "{\\"name\\": \\"" /[a-c]{1,6}/ "\\", \\"the number of it\\": " /[0-9]{1,3}/ "}"'
SAMPLINGS = [
    Sampling(),
    Sampling(repetition_penalty=1.3, no_repeat_ngram_size=3),
    Sampling(0.05, seed=1),
    Sampling(0.8, 0.9, seed=2, top_k=4, presence_penalty=0.3, frequency_penalty=0.1),
]
REQUESTS = st.fixed_dictionaries(
    {
        "prompt": st.lists(st.integers(40, 44), min_size=1, max_size=40),
        "count": st.integers(1, 30),
        "sampling": st.sampled_from(SAMPLINGS),
        "stop": st.sampled_from([(), ("77",), ("1 2",)]),
        "has_grammar": st.sampled_from([False, False, True]),
        "steps_before": st.integers(0, 6),
    }
)


@pytest.fixture(scope="module")
def opened(build):
    """`opened("dense", "draft")` is a program of three slots, which is opened once for each role."""
    with ExitStack() as programs:

        @cache
        def open_once(model, role):
            method = "mtp" if role == "head" else "off"
            path = build(*MODELS[model].split(), "seq=short", "until=compile").programs["lang_qpc_path"]
            return programs.enter_context(
                pipeline.load_program(path, full_batch_size=3, ctx_len=96, speculation=method)
            )

        yield open_once


@cache
def grammars(program):
    return GrammarCompiler(program.codec.vocabulary_json(), program.stop_token_ids)


def completion(program, index, prompt, count, has_grammar=False, steps_before=0, **decoding):
    constraint = grammars(program).constraints(GRAMMAR, 1)[0] if has_grammar else None
    return request(
        prompt, count, index, program.stop_token_ids, constraint=constraint, logprobs=2, **decoding
    )


def speculating(opened, model, method, answers):
    if method == "mtp":
        program = opened(model, "head")
        made = program.speculator
        made.costs = FixedCosts()
        return Batcher(program.sequences, speculator=made)
    program = opened(model, "model")
    program.sequences.release_all()
    if isinstance(method, float):
        made = speculator(program.sequences, [oracle(lambda each: answers[each.index].token_ids, method)])
    elif method == "lookup":
        made = speculator(program.sequences, [Forced, Lookup])
    else:
        draft = opened(
            model if method == "itself" else "windowed" if model == "hybrid" else "hybrid", "draft"
        )
        draft.sequences.release_all()
        drafter = DraftModel(draft.sequences, program.vocab_size, draft.vocab_size)
        made = speculator(program.sequences, [Forced], drafter)
    return Batcher(program.sequences, speculator=made)


def plain(program, requests):
    alone = [completion(program, at, **each, reuse_prefix=False) for at, each in enumerate(requests)]
    return [serve(Batcher(program.sequences), each)[0] for each in alone]


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=10)
@given(requests=st.lists(REQUESTS, min_size=1, max_size=5))
def test_alone_and_in_a_changing_batch(opened, model, requests):
    program = opened(model, "model")
    answers = plain(program, requests)
    for method in ("lookup", "itself", "another draft", 1.0, 0.6, 0.0, *["mtp"] * (model == "hybrid")):
        batcher = speculating(opened, model, method, answers)
        served = [completion(program, at, **each) for at, each in enumerate(requests)]
        for each, asked in zip(served, requests, strict=True):
            for _ in range(asked["steps_before"]):
                batcher.step()
            batcher.scheduler.add([each])
        drain(batcher)
        outputs = [each.wait() for each in served]
        assert outputs == answers, method
        assert [each.finish_reason for each in outputs] == [each.finish_reason for each in answers]


@pytest.mark.parametrize("model", MODELS)
def test_those_guesses_are_all_right_all_wrong_or_mixed(opened, model):
    program, asked = opened(model, "model"), {"prompt": [*range(40, 60)], "count": 60, "ignore_stop": True}
    answers, shares = plain(program, [asked]), {}
    for method in ("itself", "another draft", 1.0, 0.6, 0.0):
        served = completion(program, 0, **asked)
        assert serve(speculating(opened, model, method, answers), served) == answers
        accepted, checked = guesses([served])
        assert checked > 30
        shares[method] = accepted / checked
    assert shares["itself"] == shares[1.0] == 1
    assert shares[0.0] == 0 <= shares["another draft"] < 0.1 < shares[0.6] < 0.7


def test_the_head_reads_each_token_once_with_the_hidden_state_before_it(opened, monkeypatch):
    """Its guesses are then those of one pass over the answer, however many were dropped on the way."""
    batcher, seen = speculating(opened, "hybrid", "mtp", None), {}
    head, program = batcher.speculator.drafter, opened("hybrid", "head")
    guess = head.logits

    def watched(guesses):
        logits = guess(guesses)
        seen.update({r.length: logits[r].copy() for r in logits if not guesses[r]})
        return logits

    monkeypatch.setattr(head, "logits", watched)
    prompt = [*range(40, 110)]
    (answer,) = serve(batcher, completion(program, 0, prompt, 12, ignore_stop=True, reuse_prefix=False))
    assert answer.draft_tokens > 10 and len(seen) > 5
    tokens = prompt + answer.token_ids
    for at in range(max(seen) - 1):
        program.sequences.extend({0: Span([tokens[at]])})
        ((_, hidden),) = program.sequences.runner.hidden[0]
        (logits,) = head.sequences.extend({0: Span([tokens[at + 1]], hidden=hidden)})[0]
        assert at + 2 not in seen or (logits == seen[at + 2]).all()
    head.clear()


def test_a_grammar_gives_the_text_that_it_forces(opened):
    program = opened("dense", "model")
    asked = {"prompt": [40], "count": 60, "has_grammar": True, "sampling": replace(SAMPLINGS[3], top_k=0)}
    (answer,) = plain(program, [asked])
    served = completion(program, 0, **asked)
    batcher = Batcher(program.sequences, speculator=speculator(program.sequences, [Forced]))
    assert serve(batcher, served) == [answer]
    assert program.codec.decode(answer.token_ids).startswith('{"name": "')
    assert served.accepted_tokens > len(answer.token_ids) / 2
