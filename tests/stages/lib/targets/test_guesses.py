"""Where a session holds its state in slots, guesses change the logits only by rounding."""

from contextlib import ExitStack
from itertools import product

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import pipeline
from stages.lib.probes.statistics import relative_error
from stages.lib.runtime.sampling.sampler import Sampling
from stages.lib.runtime.scheduling.batcher import Batcher
from stages.lib.runtime.speculation.drafters import DraftModel
from stages.lib.runtime.speculation.guessers import Forced, Lookup
from tests.stages.lib.runtime.serving import drain
from tests.stages.lib.runtime.speculation.guessing import FixedCosts, guesses, oracle, speculator
from tests.stages.lib.runtime.speculation.test_same_tokens import REQUESTS, completion
from tests.support.checkpoints import read_tensors, resized, short_hybrid, write_tensors

SHAPES = ("prefill_seq_len=16", "ctx_len=96", "speculation.method=lookup", "until=compile")
MODELS = {
    "dense": "model=llama model.layers=1",
    "windowed": "model=gemma2 model.layers=2",
    "hybrid": "model=qwen3_5_moe model.layers=3 model.vision=false",
    "mamba": "model=falcon_h1 model.layers=1",
}
TARGETS = {
    "ai100": "hw=ai100 full_batch_size=3",
    "ai100 batch": "hw=ai100 batch_size=2 speculation.guesses=2 comp_ctx_lengths=[48]",
    "ai100 split": "hw=ai100 full_batch_size=2 mode=disaggregated speculation.guesses=5",
    "stock": "hw=cpu full_batch_size=3",
    "cpu": "hw=cpu full_batch_size=3",
    "gpu": "hw=gpu precision=fp32 full_batch_size=2 speculation.guesses=3",
    "hexagon": "hw=hexagon full_batch_size=2",
}
ALWAYS = [("ai100", "dense"), ("ai100", "windowed"), ("ai100", "hybrid"), ("stock", "mamba")]
TOLERANCES = {"ai100": 5e-3, "stock": 1e-4, "cpu": 1e-9, "gpu": 1e-4, "hexagon": 0.03}
"""The stand-in keeps state in fp16, and Hexagon computes in it."""
FIXTURES = {"gpu": "adapter", "hexagon": "compiler"}
OVERFLOWS = [("ai100", "gemma2"), ("cpu", "falcon_h1")]
VALIDATED = [
    ("ai100", "qwen3_5_moe"),
    ("ai100", "qwen4_exp"),
    ("ai100 batch", "gemma3_text"),
    ("ai100 split", "qwen3_5_moe"),
    ("stock", "qwen3_5_moe"),
    ("cpu", "qwen4_exp"),
    ("gpu", "qwen3_5_moe"),
    ("hexagon", "qwen3_5_moe"),
]
FATAL = 300
LONG = {"prompt": [*range(40, 60)], "count": 24, "sampling": Sampling(), "ignore_stop": True}


def cells(targets, models, always):
    exhaustive = pytest.mark.exhaustive
    return [
        pytest.param(*each, marks=() if each in always else exhaustive) for each in product(targets, models)
    ]


@pytest.fixture
def opened(build, sdk, request):
    """`opened("ai100", "dense")` is a program on a device of its own, which lasts as long as the test."""

    def open_program(target, model, *overrides, **options):
        overrides = [*MODELS.get(model, model).split(), *SHAPES, *TARGETS[target].split(), *overrides]
        if target.startswith("ai100"):
            overrides.append(f"hw.sdk_root={sdk.root}")
            options["sdk_root"] = str(sdk.root)
        elif target == "stock":
            options["kernels"] = "stock"
        elif target in FIXTURES:
            request.getfixturevalue(FIXTURES[target])
        path = build(*overrides).step("compile").path
        return programs.enter_context(pipeline.load_program(path, **options))

    sdk.plug_in(4)
    with ExitStack() as programs:
        yield open_program


def served(program, made, requests, **decoding):
    program.sequences.release_all()
    batcher = Batcher(program.sequences, speculator=made)
    completions = [completion(program, at, **each, **decoding) for at, each in enumerate(requests)]
    for each, asked in zip(completions, requests, strict=True):
        for _ in range(asked.get("steps_before", 0)):
            batcher.step()
        batcher.scheduler.add([each])
    drain(batcher)
    return completions


def assert_same_up_to_a_near_tie(actual, expected, tolerance):
    """The same sampler drew both, so the first token that differs came from logits as near as all before."""
    actual.wait()
    pairs = zip(actual.token_ids, expected.token_ids, strict=False)
    same = next((at for at, (one, other) in enumerate(pairs) if one != other), None)
    assert same is not None or actual.wait().text == expected.wait().text
    logits = (np.array(each.seen_logits[: None if same is None else same + 1]) for each in (actual, expected))
    assert relative_error(*logits).max() < tolerance
    return same is None


@pytest.mark.parametrize(("target", "model"), cells([t for t in TARGETS if t != "cpu"], MODELS, ALWAYS))
@pytest.mark.slow
def test_each_method_gives_the_plain_tokens_alone_and_in_a_changing_batch(opened, target, model):
    program, draft = opened(target, model), opened(target, model)
    assert program.speculation == ("lookup",) and ("Cloud AI 100 (" in program.runner) == ("ai100" in target)
    kind, tolerance = type(program.speculator), TOLERANCES[target.split()[0]]
    counts, identical, is_slow = {}, [], target in ("gpu", "hexagon")

    @settings(max_examples=2, phases=[Phase.explicit, *[Phase.generate] * (not is_slow)])
    @example([LONG | {"count": 14}, LONG | {"prompt": [41], "count": 6}] if is_slow else [LONG])
    @given(st.lists(REQUESTS, min_size=2, max_size=4))
    def check(requests):
        plain = served(program, None, requests, reuse_prefix=False)
        for method in (0.6, "draft") if is_slow else ("lookup", "draft", 1.0, 0.6, 0.0):
            guessers, drafter = [Forced, Lookup], None
            if method == "draft":
                draft.sequences.release_all()
                guessers, drafter = [], DraftModel(draft.sequences, program.vocab_size, draft.vocab_size)
            elif method != "lookup":
                guessers = [oracle(lambda each: plain[each.index].token_ids, method)]
            guessed = served(program, speculator(program.sequences, guessers, drafter, kind), requests)
            for pair in zip(guessed, plain, strict=True):
                identical.append(assert_same_up_to_a_near_tie(*pair, tolerance))
            counts.setdefault(method, guesses(guessed[:1]))  # These are the first example's.

    check()
    shares = {method: accepted / checked for method, (accepted, checked) in counts.items() if checked}
    assert 0 < shares[0.6] < 0.8 < shares["draft"] and (is_slow or (shares[0.0], shares[1.0]) == (0, 1))
    assert np.mean(identical) > (0.4 if target == "hexagon" else 0.9)


@pytest.mark.parametrize("target", ["ai100", "ai100 split", *FIXTURES])
@pytest.mark.exhaustive
def test_a_head_of_its_own_gives_the_plain_tokens(opened, tmp_path, target):
    folder = short_hybrid(tmp_path, kinds=("linear", "full"))
    program = opened(target, f"model={folder} model.vision=false", "speculation.method=mtp")
    assert program.speculation == ("mtp",)
    program.speculator.costs = FixedCosts()
    asked = [LONG | {"count": 8}, LONG | {"prompt": [41], "count": 6, "steps_before": 3}]
    plain, guessed = (served(program, made, asked) for made in (None, program.speculator))
    for pair in zip(guessed, plain, strict=True):
        assert_same_up_to_a_near_tie(*pair, TOLERANCES[target.split()[0]])
    assert guesses(guessed)[1] > 12


@pytest.mark.parametrize(
    ("target", "model"), cells(["ai100", "stock", "cpu"], ["gemma2", "falcon_h1"], OVERFLOWS)
)
@pytest.mark.slow
def test_a_guess_that_overflows_fails_no_answer(opened, tmp_path, target, model):
    folder = resized(model, tmp_path, tie_word_embeddings=False)
    tensors = read_tensors(folder)
    tensors["model.embed_tokens.weight"][FATAL] = np.nan
    write_tensors(folder, tensors)
    program = opened(target, f"model={folder} model.layers=2")
    asked = [LONG | {"prompt": [*range(40, 40 + length)]} for length in (50, 3)]
    plain = served(program, None, asked)

    def answer(each):
        right = plain[each.index].token_ids
        return right if each.index else [*right[:8], *[FATAL] * 3, *right[11:]]

    guessed = served(program, speculator(program.sequences, [oracle(answer, 1)]), asked)
    assert [each.takes_guesses for each in guessed] == [False, True]
    for pair in zip(guessed, plain, strict=True):
        assert_same_up_to_a_near_tie(*pair, TOLERANCES[target])
    (failed,) = served(program, program.speculator, [LONG | {"prompt": [40, FATAL]}])
    assert "not finite" in str(failed.error)


@pytest.mark.parametrize(("target", "model"), VALIDATED)
@pytest.mark.exhaustive
def test_validation_runs_right_and_wrong_guesses(build, request, target, model):
    if target in FIXTURES:
        request.getfixturevalue(FIXTURES[target])
    overrides = [
        *TARGETS[target].split(),
        "image_sizes=[[64,96]]",
        *["hw.kernels=stock"] * (target == "stock"),
    ]
    layers = ["model.layers=3"] * (model == "qwen3_5_moe")
    report = build(f"model={model}", *layers, *SHAPES[:-1], *overrides).validation
    assert "right and wrong guesses of speculative decoding" in report["covered"]
