import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig

from stages.errors import InputError, StageError
from stages.lib.runtime.sampling.sampler import Sampler, Sampling
from stages.lib.runtime.text.stream import StopStrings

SHARES = np.array([0.05, 0.5, 0.15, 0.3])


def draws(count, logits=None, prompt=0, **sampling):
    sampler = Sampler(Sampling(**sampling), prompt)
    return [sampler.choose(np.log(SHARES) if logits is None else np.float32(logits)) for _ in range(count)]


def test_the_default_is_greedy():
    assert draws(5) == [1] * 5


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [(1, 1, SHARES), (0.5, 1, SHARES**2), (1, 0.7, [0, 0.5, 0, 0.3]), (1, 0.81, [0, 0.5, 0.15, 0.3])],
)
def test_draws_follow_the_tempered_nucleus(temperature, top_p, weights):
    counts = np.bincount(draws(4000, temperature=temperature, top_p=top_p), minlength=4)
    np.testing.assert_allclose(counts / 4000, np.divide(weights, sum(weights)), atol=0.025)
    assert np.array_equal(counts > 0, np.greater(weights, 0))


@pytest.mark.parametrize("sampling", [{"temperature": 1e-320}, {"temperature": 5, "top_p": 1e-12}])
def test_extreme_settings_give_the_best_token(sampling):
    assert draws(20, **sampling) == [1] * 20


def test_a_masked_token_is_never_drawn():
    assert set(draws(200, [-math.inf, 0, 0, -math.inf], temperature=1)) == {1, 2}


def test_the_seed_and_the_prompt_decide_the_draws():
    first = draws(30, temperature=1, seed=1)
    assert first == draws(30, temperature=1, seed=1)
    assert first != draws(30, temperature=1, seed=2)
    assert first != draws(30, temperature=1, seed=1, prompt=1)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_overflowed_logits_point_to_the_precision(bad):
    with pytest.raises(StageError, match="precision"):
        draws(1, [9, bad, 0])


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": -1}, {"temperature": math.nan}, {"top_p": 0}, {"top_p": 1.5}, {"seed": -1}),
        *({"seed": 1.5}, {"top_k": -1}, {"min_p": 2}, {"repetition_penalty": 0}, {"top_p": "1"}),
        *({"presence_penalty": math.inf}, {"frequency_penalty": math.nan}, {"logit_bias": {1: math.nan}}),
    ],
    ids=str,
)
def test_settings_out_of_range_are_refused(settings):
    with pytest.raises(InputError, match="Give"):
        Sampling(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 7},
        {"min_p": 0.1, "temperature": 1.5},
        {"top_p": 0.6},
        {"top_p": 0.999, "temperature": 0.5},
        {"top_k": 40, "top_p": 0.9, "min_p": 0.05, "temperature": 0.7},
        {"repetition_penalty": 3.0, "suppress_tokens": [2, 3], "begin_suppress_tokens": [4], "top_k": 900},
    ],
    ids=str,
)
def test_the_first_token_has_the_distribution_of_transformers(settings):
    """Even steps through the unit interval stand for the random numbers, so each count is right to one."""
    logits, prompt, count = (
        np.random.default_rng(0).normal(0, 3, 1000).astype(np.float32),
        range(0, 1000, 5),
        500,
    )
    logits[2:5] = logits.max() - [0.1, 0.2, 0.3]
    settings = {"temperature": 1.0, "top_k": 0} | settings
    config = GenerationConfig(do_sample=True, **settings)
    config._eos_token_tensor = None
    model = SimpleNamespace(_merge_criteria_processor_list=lambda own, _: own, config=PreTrainedConfig())
    processors = GenerationMixin._get_logits_processor(model, config, len(prompt), device="cpu")
    expected = processors(torch.tensor([prompt]), torch.tensor(logits)[None]).softmax(-1)[0].numpy()

    def draw(share):
        sampler = Sampler(Sampling(**settings), 0, prompt)
        sampler._random = SimpleNamespace(random=lambda: share)
        return sampler.choose(logits)

    counts = np.bincount([draw((step + 0.5) / count) for step in range(count)], minlength=len(logits))
    np.testing.assert_allclose(counts, expected * count, atol=1.001)
    assert expected[[draw(0), draw(1 - 2**-53), *np.flatnonzero(counts)]].all()


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.75}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2}, [0, 1, 0, 0, 0]),
        ({"logit_bias": {2: 3.5, 0: -math.inf}}, [2] * 5),
        ({"begin_suppress_tokens": [0]}, [1, 0, 0, 0, 0]),
    ],
    ids=str,
)
def test_penalties_count_the_answer_so_far(settings, tokens):
    assert draws(5, [3, 2, 0], **settings) == tokens


def test_no_seed_is_a_fresh_one_each_time():
    assert draws(60, temperature=1, seed=None) != draws(60, temperature=1, seed=None)


@given(
    st.text("ab", max_size=12), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), st.integers(1, 5)
)
def test_text_ends_before_the_first_stop_string_however_it_is_cut(text, stops, step):
    stream = StopStrings(stops)
    shown = "".join(stream.push(text[start : start + step]) for start in range(0, len(text), step))
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    end, start = min(ends, default=(0, len(text)))
    assert (shown + stream.flush(), stream.found) == (text[:start], text[start:end] or None)


def test_a_grammar_gets_a_banned_token_where_it_allows_no_other():
    def only_the_last(logits):
        logits[:2] = -np.inf

    grammar = SimpleNamespace(mask=only_the_last, accept=lambda _: None)
    sampler = Sampler(Sampling(min_new_tokens=5, stop_token_ids=[2]), 0, [1], grammar)
    assert sampler.choose(np.float32([3, 2, 1])) == 2
