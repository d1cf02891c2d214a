from contextlib import contextmanager
from functools import cache

import pytest

import pipeline
from tests.support.checkpoints import miniature


class Journal(pipeline.Progress):
    """Notes which steps of the evaluate stage run."""

    def __init__(self):
        self.labels, self.notes = [], []

    @contextmanager
    def task(self, label, total=None, unit="items"):
        self.labels.append(label)
        amounts = []
        yield amounts.append
        if label.startswith(("Running the program on", "Scoring", "Generating")):
            assert sum(amounts) == total, label

    def note(self, message):
        self.notes.append(message)

    def count(self, start):
        return sum(label.startswith(start) for label in self.labels)


@pytest.fixture
def journal():
    return Journal()


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    return cache(lambda model_type: miniature(model_type, tmp_path_factory.mktemp("checkpoint")))
