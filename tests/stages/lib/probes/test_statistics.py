import numpy as np
import pytest

from stages.lib.probes.statistics import TOLERANCE, Mean, Tolerance, divergence
from stages.lib.uses.generate.predictions import Predictions


def test_divergence_is_measured_from_the_original():
    original, actual = np.log([[0.9, 0.1]]), np.log([[0.5, 0.5]])
    assert divergence(actual, original) == pytest.approx(0.9 * np.log(1.8) + 0.1 * np.log(0.2))


@pytest.mark.parametrize("noise", [0, 3e-5, 1])
@pytest.mark.parametrize("error", [0, TOLERANCE, 2e-4, 1e-3, 1e-2, 2e-2, np.inf])
def test_the_noise_is_measured_once_and_only_where_it_can_decide(noise, error):
    asked = []
    tolerance = Tolerance(lambda: asked.append(noise) or noise)
    for _ in range(2):
        assert tolerance.is_exceeded_by(np.array([error])) == (error > np.clip(10 * noise, 1e-4, 1e-2))
    assert len(asked) == (TOLERANCE < error <= 1e-2)


def test_the_standard_error_counts_passages_and_not_their_tokens():
    mean = Mean.over([np.full(100, value) for value in (1.0, 2.0, 6.0)])
    assert (mean.value, mean.tokens) == (3, 300)
    assert mean.error == pytest.approx(np.std([1, 2, 6], ddof=1) / np.sqrt(3))


@pytest.mark.parametrize(("vocabulary", "within"), [(500, 1e-5), (8000, 0.02)])
def test_sampled_predictions_give_the_divergence_over_the_whole_vocabulary(vocabulary, within):
    """These predictions are so flat that the likeliest 1024 of 8000 tokens hold only two thirds of them."""
    original, change = np.random.default_rng(0).normal(size=(2, 200, vocabulary)).astype(np.float32)
    original *= 1.5
    actual, kept = original + change / 2, Predictions.of(original, seed=1)
    assert kept.divergence(actual).mean() == pytest.approx(divergence(actual, original).mean(), rel=within)
    assert np.array_equal(kept.agreement(actual), actual.argmax(-1) == original.argmax(-1))
    assert kept.divergence(actual * np.nan).min() == np.inf
