"""Whole processes with the real stages: an install from a wheel or from git, and what a hit imports."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import psutil
import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

import pipeline
from pipeline.programs.deployment import _pins
from stages.lib.targets.cpu.compilation import library_name, native_sets
from tests.pipeline.server.running import as_command
from tests.pipeline.toy import REPOSITORY, artifacts
from tests.support.environments import install, new_environment

SWEEP = ["model=qwen3_5_moe", "model.layers=3", "hw=cpu,ai100", "seq=short", "until=compile"]
HIT = """
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
from pipeline.cli.main import main
status = main(sys.argv[1:], sys.stdout, sys.stderr)
sys.exit(status or sorted({"torch", "transformers", "onnx", "onnxruntime", "numpy"} & {*sys.modules}) or 0)
"""


@pytest.mark.slow
def test_a_wheel_elsewhere_builds_the_same_bytes_and_leaves_nothing_behind(tmp_path):
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=["standard"])
    site, empty, theirs, ours = (tmp_path / name for name in ("some site", "empty", "theirs", "ours"))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert {path.name for path in site.iterdir() if "-" not in path.name} == {"pipeline", "stages"}
    assert (site / "pipeline/py.typed").is_file()
    assert {path.name for path in site.rglob("*.so")} == set(map(library_name, native_sets()))
    empty.mkdir()
    surroundings = {"PYTHONHASHSEED": "7", "LC_ALL": "C", "TZ": "Asia/Tokyo", "OMP_NUM_THREADS": "1"}
    places = {"PYTHONPATH": str(site), "PIPELINE_CACHE": str(theirs), "HOME": str(empty), "USER": "other"}
    command = [sys.executable, "-m", "pipeline", "-m", *SWEEP]
    environment = os.environ | surroundings | places
    ran = subprocess.run(command, cwd=empty, env=environment, umask=0o077, capture_output=True, check=False)
    assert ran.returncode == 0, ran.stderr.decode()
    assert list(empty.iterdir()) == []
    pipeline.build(*SWEEP, f"cache.dir={ours}", multirun=True).raise_for_failure()
    found, expected = artifacts(theirs), artifacts(ours)
    assert sum(name.endswith("model.onnx.data") for name in found) == 4
    assert [name for name in {*found, *expected} if found.get(name) != expected.get(name)] == []


def as_wheel(folder):
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(folder), versions=["standard"])
    return f"file://{wheel}"


def as_git_url(folder):
    """Commit the working tree to a new repository. The kernels go in too, which spares compiling them."""
    git = [
        "git",
        f"--git-dir={folder / 'origin'}",
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.com",
    ]
    libraries = map(str, (REPOSITORY / "stages").rglob("*.so"))
    for words in (["init"], ["add", "."], ["add", "--force", *libraries], ["commit", "--message=All"]):
        environment = {"PATH": os.environ["PATH"], "GIT_WORK_TREE": REPOSITORY}
        subprocess.run([*git, *words], cwd=REPOSITORY, env=environment, check=True, capture_output=True)
    return f"git+file://localhost{folder / 'origin'}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [as_git_url, pytest.param(as_wheel, marks=pytest.mark.exhaustive)])
def test_an_install_builds_and_serves_outside_the_clone(tmp_path, monkeypatch, source):
    """The environment has only what is declared, so a dependency that is not would be missed."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *project["optional-dependencies"]["serve"], "hatchling"]
    python = new_environment(
        tmp_path / "venv", [Requirement(pin).name for pin in _pins(map(Requirement, declared))]
    )
    install(python, "--no-build-isolation", f"qpc-pipeline[serve] @ {source(tmp_path)}")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    with as_command("serve", "model=llama", "seq=short", start=[python.with_name("qpc-pipeline")]) as server:
        assert re.search(r"with our .* kernels", server.banner)
        status, answer = server.fetch(
            "/v1/completions", {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}
        )
        assert (status, answer["usage"]["completion_tokens"]) == (200, 4)
        mapped = [each.path for each in psutil.Process(server.process.pid).memory_maps()]
    kernels = [path for path in mapped if "/stages/" in path]
    assert kernels and all(path.startswith(str(tmp_path / "venv")) for path in kernels)


def test_a_wheel_builds_without_a_c_compiler(tmp_path, monkeypatch):
    kernels = "stages/lib/targets/cpu"
    shutil.copytree(REPOSITORY / kernels, tmp_path / kernels, ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "pipeline").mkdir()
    for name in ("pyproject.toml", "hatch_build.py", "pipeline/version.py", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, tmp_path / name)
    monkeypatch.setenv("CC", str(tmp_path / "no compiler"))
    (wheel,) = WheelBuilder(str(tmp_path)).build(directory=str(tmp_path), versions=["standard"])
    assert wheel.endswith("py3-none-any.whl")


@pytest.mark.parametrize("name", ["program", "sys.program"])
def test_a_program_that_is_never_closed_lets_python_exit_quietly(build, name):
    folder = build("model=llama", "seq=short", "until=compile").programs["lang_qpc_path"]
    # Python clears the globals of the modules that something still holds, as torch holds many.
    script = f"import sys, pipeline; {name} = pipeline.load_program(sys.argv[1]); sys.all = {{**sys.modules}}"
    command = [sys.executable, "-c", script, folder]
    ran = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stderr) == (0, "")


def test_a_hit_imports_nothing_heavy_and_uses_no_network(build):
    build("model=llama", "seq=short")
    command = [sys.executable, "-c", HIT, "model=llama", "seq=short", "--json"]
    ran = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert (ran.returncode, {step["status"] for step in json.loads(ran.stdout)["builds"][0]["stages"]}) == (
        0,
        {"cached"},
    ), ran.stderr
