"""A pack's deploy/ folder is followed as an operator would, but with no package registry."""

import json
import re
import shlex
import shutil
import subprocess
from importlib import metadata

import pytest
from packaging.requirements import Requirement

import pipeline
from pipeline.programs import deployment
from tests.pipeline.server.running import as_command
from tests.support.environments import install, new_environment

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def pack(cli, tmp_path_factory):
    out = tmp_path_factory.mktemp("opt") / "demo/pack"
    assert cli("pack", "model=llama", "prefill_seq_len=16", "ctx_len=256", "--out", out).status == 0
    return out


@pytest.fixture(scope="module")
def pins(pack):
    lines = (pack / "deploy/requirements.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


@pytest.fixture(scope="module")
def unit(pack):
    """The unit's text, with the test's folder in place of /opt/pipeline."""
    return (pack / "deploy/pipeline@.service").read_text().replace("/opt/pipeline", str(pack.parents[1]))


@pytest.fixture(scope="module")
def python(pack, pins):
    """A new environment. Links to the pinned distributions stand for downloads, and pip checks them."""
    python = new_environment(pack.parent / "venv", [pin.name for pin in pins])
    install(python, "-r", "deploy/requirements.txt", *pack.glob("deploy/*.whl"), cwd=pack)
    return python


def test_every_requirement_is_pinned_and_none_is_ours_or_only_for_building(pins):
    assert all(re.fullmatch(r"==[\w.!]+", str(pin.specifier)) for pin in pins)
    names = {pin.name for pin in pins}
    assert names >= {"onnxruntime", "flatbuffers", "tokenizers", "uvicorn", "pydantic-core"}
    assert not names & {"torch", "transformers", "qpc-pipeline", "pytest", "onnxruntime-qnn"}


def test_the_wheel_has_the_packages_console_script(pack):
    (wheel,) = pack.glob("deploy/*.whl")
    (packed,) = metadata.distributions(path=[str(wheel)])
    assert list(packed.entry_points) == list(metadata.distribution("qpc-pipeline").entry_points)


def test_a_requirement_that_is_not_installed_keeps_its_range():
    assert deployment._pins([Requirement("Not_Installed>=1; extra == 'serve'")]) == ["not-installed>=1"]


@pytest.mark.slow
def test_the_units_command_serves_from_a_new_environment(pack, python, unit, monkeypatch):
    with pipeline.load_program(pack) as program:
        expected, runner = program.generate(MESSAGES, max_new_tokens=6).outputs[0].text, program.runner
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(python.parent)
    found = "import importlib.util as u; print(*(bool(u.find_spec(x)) for x in ('torch', 'transformers')))"
    assert subprocess.check_output([python, "-c", found], text=True) == "False False\n"

    start = re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1]
    words = shlex.split(start.replace("%i", "demo").replace("$OPTIONS", "ctx_len=128"))
    with as_command(*words[3:], start=words[:3]) as server:
        assert runner in server.banner
        body = {"messages": MESSAGES, "max_tokens": 6, "temperature": 0}
        assert server.fetch("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"] == expected
        body |= {"response_format": {"type": "json_object"}}
        assert server.fetch("/v1/chat/completions", body)[0] == 200


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(python, unit, tmp_path):
    (path := tmp_path / "pipeline@demo.service").write_text(unit)
    ran = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True, check=False)
    assert (ran.returncode, [line for line in ran.stderr.splitlines() if "pipeline@" in line]) == (0, [])


def test_the_containerfile_installs_and_serves_the_packs_own_files(pack):
    text = (pack / "deploy/Containerfile").read_text()
    installed = re.search(r"^RUN pip install --no-cache-dir -r (\S+) (\S+)$", text, re.MULTILINE).groups()
    assert all((pack / name.lstrip("/")).is_file() for name in installed)
    _, _, _, *words = json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.MULTILINE)[1])
    assert words == ["serve", "--program", "/pack", "--host", "0.0.0.0"]
