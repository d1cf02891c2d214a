import sys

import pytest

from tests.stages.lib.targets.ai100.standin.sdk import StandInSdk


@pytest.fixture
def sdk(tmp_path, monkeypatch):
    """A stand-in SDK with a compiler and, until `plug_in`, no card."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield StandInSdk(tmp_path / "qti aic")
    for name in ("qaicrt", "QAicApi_pb2"):
        sys.modules.pop(name, None)
