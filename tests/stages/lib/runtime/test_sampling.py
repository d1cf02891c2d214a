import math

import numpy as np
import pytest

from stages.errors import InputError, StageError
from stages.lib.runtime.sampling import Sampler, Sampling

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
    [{"temperature": -1}, {"temperature": math.nan}, {"top_p": 0}, {"top_p": 1.5}, {"seed": -1}],
    ids=str,
)
def test_settings_out_of_range_are_refused(settings):
    with pytest.raises(InputError, match="Give"):
        Sampling(**settings)
