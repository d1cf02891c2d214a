from functools import partial

import pytest

from tests.support import checkpoints


@pytest.fixture
def miniature(tmp_path):
    return partial(checkpoints.miniature, parent=tmp_path)


@pytest.fixture
def load(tmp_path):
    return partial(checkpoints.load, scratch=tmp_path)
