"""Fixtures for every test. Builds run in this process, so torch is imported once for the whole suite."""

import functools
import gc
import io
import json
import os
import sys
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

import pipeline
from pipeline.cli.main import main
from tests.stages.lib.targets.ai100.standin.sdk import StandInSdk

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads starve the processes that tests start
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on loopback, if set before it is imported
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart():
    gc.disable()  # Collection imports torch, which makes a million objects and no garbage.


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(50_000)  # Graphs are many small objects, which the default would scan over and over.
    gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Files with many slow tests go first, so that neither worker is left with a long one at the end."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


@dataclass(frozen=True)
class Ran:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture(scope="session", autouse=True)
def cache_root(tmp_path_factory):
    """The cache of the whole run. A test that damages entries, or counts misses, gives its own cache.dir."""
    root = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PIPELINE_CACHE", str(root))
        yield root


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """Only a power cut could show the difference, and a build flushes some fifty times."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session")
def build():
    """`build("model=llama", "hw=ai100")` gives the `pipeline.Build`, or raises what made it fail."""

    def run(*overrides, **options):
        result = pipeline.build(*overrides, **options)
        result.raise_for_failure()
        return result.builds[0]

    return run


@pytest.fixture(scope="session")
def cli():
    """`cli("generate", "model=llama", "--json", ...)` runs the command line, and gives a `Ran`."""

    def run(*arguments):
        stdout, stderr = io.StringIO(), io.StringIO()
        status = main([str(argument) for argument in arguments], stdout, stderr)
        return Ran(status, stdout.getvalue(), stderr.getvalue())

    return run


@pytest.fixture
def sdk(tmp_path, monkeypatch):
    """A stand-in SDK with a compiler and, until `plug_in`, no card."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield StandInSdk(tmp_path / "qti aic")
    for name in ("qaicrt", "QAicApi_pb2"):
        sys.modules.pop(name, None)


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """`text_model("embed/bert")` gives the folder of one of `tests.support.text_models.MINIATURES`."""
    from tests.support.text_models import MINIATURES

    return functools.cache(lambda name: MINIATURES[name](tmp_path_factory.mktemp(name.replace("/", "-"))))
