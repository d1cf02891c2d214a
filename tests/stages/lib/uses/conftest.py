import sys

import pytest
import torch
from transformers import BertConfig, BertModel

from tests.support.manual import write_files


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    """An importable folder with the files that docs/reference/extending.md tells its reader to write."""
    folder = write_files("extending.md", tmp_path_factory.mktemp("manual"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        forget("pooling")
        yield folder
        forget("pooling")


def forget(package):
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """Its weights are large enough for attention to depend on the tokens."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    folder = tmp_path_factory.mktemp("bert")
    BertModel(BertConfig(vocab_size=100, initializer_range=0.15, **sizes)).save_pretrained(folder)
    return folder
