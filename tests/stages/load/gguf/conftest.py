import copy

import pytest

from tests.support import checkpoints
from tests.support.gguf_files import converted


@pytest.fixture(scope="session")
def small_llama(tmp_path_factory):
    folder = checkpoints.resized("llama", tmp_path_factory.mktemp("gguf"), num_hidden_layers=1)
    return folder, converted(folder)


@pytest.fixture
def contents(small_llama):
    """One layer of Llama, to edit and write."""
    return copy.deepcopy(small_llama[1])
