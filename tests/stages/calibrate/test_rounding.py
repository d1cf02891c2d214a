"""The arithmetic of calibration, on matrices that are small enough to check another way."""

import itertools

import numpy as np
import pytest
import torch

from stages.calibrate.feedback import Feedback
from stages.calibrate.rounding import round_matrices
from stages.calibrate.schemes import Option, allocate, smallest_size
from stages.calibrate.statistics import Statistics
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.tolerance import is_within_feedback

NIBBLES, BYTES = (Blocks(bits, 32, scale_type="float16") for bits in (4, 8))
WIDTH = 288


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(seed, tokens):
    return normal(seed, tokens, WIDTH) @ (normal(0, WIDTH, WIDTH) * torch.logspace(0, -2, WIDTH)[:, None])


def rounded(matrix, feedback, blocks=NIBBLES):
    return torch.from_numpy(blocks.decode(round_matrices(matrix[None], [feedback], blocks))[0])


@pytest.fixture(scope="module")
def statistics():
    found = Statistics((48, WIDTH))
    found.add_products(correlated(1, 4096), normal(2, 4096, 48))
    return found


def test_feedback_rounds_as_gptq_does_with_the_inverse_hessian(statistics):
    matrix, lower = normal(3, 48, WIDTH), statistics.hessian()
    feedback = Feedback.of(lower)
    parts = round_matrices(matrix[None], [feedback], NIBBLES)
    scales = torch.from_numpy(parts[1][0]).double().repeat_interleave(32, 1)
    hessian, left = (lower + lower.tril(-1).T).double(), matrix.double()
    inverse, expected = hessian.inverse(), torch.empty_like(left)
    assert hessian.diagonal()[feedback.order].diff().max() <= 0
    for column in feedback.order:
        expected[:, column] = (left[:, column] / scales[:, column]).round().clamp(-8, 7) * scales[:, column]
        left = left - torch.outer(
            left[:, column] - expected[:, column], inverse[column] / inverse[column, column]
        )
        inverse = inverse - torch.outer(inverse[:, column], inverse[column] / inverse[column, column])
    agree = np.isclose(NIBBLES.decode(parts)[0], expected.numpy()).all(1)
    assert agree.mean() > 0.9  # A tie that float32 breaks the other way changes the rest of its row.


@pytest.mark.parametrize("blocks", [NIBBLES, BYTES])
def test_feedback_halves_the_error_on_unseen_inputs(statistics, blocks, tmp_path):
    with (tmp_path / "data").open("wb") as file:
        file.write(b"first")
        offset = Feedback.of(statistics.hessian()).append(file)
    matrix, unseen = normal(3, 48, WIDTH), correlated(4, 512)
    calibrated = rounded(matrix, Feedback.read(tmp_path / "data", offset, WIDTH), blocks)
    nearest = torch.from_numpy(blocks.decode(blocks.encode(matrix.numpy())))
    fed_back, plain = ((unseen @ (each - matrix).T).square().sum() for each in (calibrated, nearest))
    assert fed_back < plain / 2


def test_the_expected_loss_is_near_the_measured_one(statistics):
    matrix, feedback = normal(3, 48, WIDTH), Feedback.of(statistics.hessian())
    (expected,) = statistics.losses(matrix, feedback.costs, [NIBBLES])
    moved = correlated(4, 4096) @ (rounded(matrix, feedback) - matrix).T
    assert expected == pytest.approx(float((moved * normal(5, 4096, 48)).sum(1).square().sum() / 2), rel=0.5)


@pytest.mark.parametrize("blocks", [NIBBLES, BYTES])
def test_no_feedback_and_no_range_of_weights_takes_a_row_past_what_validation_allows(blocks):
    matrix = normal(6, 12, 64) * torch.logspace(-9, 2, 12)[:, None]
    matrix[0] = 0
    wild = Feedback(torch.arange(64), torch.logspace(0, -9, 64), normal(7, 64, 64).tril(-1) * 50)
    assert is_within_feedback(blocks, rounded(matrix, wild, blocks).numpy(), matrix.numpy())


def test_the_allocation_is_the_best_that_fits():
    random = np.random.default_rng(0)
    menus = [
        [Option(BYTES, int(random.integers(1, 99)), random.random()) for _ in range(3)] for _ in range(5)
    ]
    for budget in range(smallest_size(menus), 500, 37):
        fitting = [each for each in itertools.product(*menus) if sum(one.size for one in each) <= budget]
        assert tuple(allocate(menus, budget)) == min(fitting, key=lambda each: sum(one.loss for one in each))
