import shutil

import pytest

from stages.lib.models.facts import ModelFacts, Sizes, VisionFacts
from stages.lib.models.miniatures.tokenizer import SPECIAL_IDS, VOCAB_SIZE
from stages.lib.runtime.scheduling import prefixes
from stages.lib.runtime.state import kinds, pages
from tests.stages.lib.runtime.toy import PAGE
from tests.support.checkpoints import load, miniature


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """What generation reads of a load artifact."""
    scratch = tmp_path_factory.mktemp("model")
    folder = load(miniature("qwen3_vl", scratch), scratch).folder
    markers = (SPECIAL_IDS[name] for name in ("image_pad", "vision_start", "vision_end"))
    vision, sizes = VisionFacts(16, 2, 2, 0, *markers), Sizes(0, 0, False, 0, 0, 0, 0)
    ModelFacts("Toy", "Toy", "qwen3_vl", 1, VOCAB_SIZE, None, "", None, 0, (), sizes, vision).write(folder)
    return folder


@pytest.fixture
def model_copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture(scope="session")
def facts(model):
    return ModelFacts.read(model)


@pytest.fixture
def small_pages(monkeypatch):
    """Pages and steps of reuse that suit the toy's short sequences."""
    for module in (kinds, pages):
        monkeypatch.setattr(module, "PAGE_TOKENS", PAGE)
    monkeypatch.setattr(pages, "_MOST_SPARE_BYTES", 8192)
    monkeypatch.setattr(prefixes, "REUSE_STEP", 1)
