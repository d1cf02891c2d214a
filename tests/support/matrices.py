"""A matrix of builds is too slow to run whole with every change, so a few of its cells stand for it."""

import itertools

import pytest


def matrix(*axes, always):
    """Return every cell as parameters. Those not in `always`, which has every value, are exhaustive."""
    assert [set(values) for values in zip(*always, strict=True)] == [set(axis) for axis in axes]
    return [
        pytest.param(*cell, marks=() if cell in always else pytest.mark.exhaustive)
        for cell in itertools.product(*axes)
    ]
