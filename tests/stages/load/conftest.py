import shutil
from functools import cache, partial
from tempfile import mkdtemp

import pytest

from tests import checkpoints


@pytest.fixture(scope="session")
def _originals(tmp_path_factory):
    return cache(partial(checkpoints.miniature, parent=tmp_path_factory.mktemp("miniatures")))


@pytest.fixture
def miniature(_originals, tmp_path):
    """Gives a new copy of a model type's miniature, to edit."""
    return lambda model_type: shutil.copytree(_originals(model_type), tmp_path / mkdtemp(dir=tmp_path) / "m")


@pytest.fixture
def load(tmp_path):
    return partial(checkpoints.load, scratch=tmp_path)
