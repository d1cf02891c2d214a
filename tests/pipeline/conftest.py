import pytest

from tests.pipeline.toy import Toy
from tests.support.hub import configure


@pytest.fixture
def toy(tmp_path, monkeypatch):
    world = Toy(tmp_path)
    monkeypatch.setenv("TOY_SCRIPT", str(world.script))
    return world


@pytest.fixture
def toy_cli(toy, cli):
    """The command line, with the toy's stages, checkpoint and cache."""
    return lambda *arguments: cli(*toy.arguments, *arguments)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty Hub cache, and no network."""
    configure(monkeypatch, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE=True)
    return tmp_path / "hub"
