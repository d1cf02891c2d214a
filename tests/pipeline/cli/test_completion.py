"""The console script, and its completion: what is offered, and what Tab does in each real shell."""

import os
import pty
import select
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest

from pipeline.cli.completion import offers
from pipeline.version import DISTRIBUTION
from tests.pipeline.servers import program
from tests.pipeline.toy import REPOSITORY

SHELLS = {
    # The flags that keep the user's own files out, and the line that the help tells users to add.
    "bash": (["--norc", "-i"], 'eval "$(qpc-pipeline completion bash)"'),
    "zsh": (
        ["-f", "-i"],
        'bindkey -e; autoload compinit; compinit -D -u; eval "$(qpc-pipeline completion zsh)"',
    ),
    "fish": (["--no-config", "-i"], "qpc-pipeline completion fish | source"),
}
TYPED = {
    # What is typed, and the arguments that result. A closing X shows whether Tab added a space.
    "gene\t--no-cha\tX": "generate|--no-chat|X",
    "ctx_\t8": "ctx_len=8",
    "hw=ai100_u\thw.decode.exp\tpa\tX": "hw=ai100_ultra|hw.decode.experts=packed|X",
    "-m precision=int8,f\tX": "-m|precision=int8,fp32|X",
    "serve --log-level=wa\tX": "serve|--log-level=warning|X",
    "evaluate.data=my\tch\tX": "evaluate.data=my data/chats (1).jsonl|X",
    "cache.dir=~/ow\tX": "cache.dir=~/own/X",
    "'evaluate.data=my data/ch\t": "evaluate.data=my data/chats (1).jsonl",
    "generate --prompt-file - --image ~/my\tX": "generate|--prompt-file|-|--image|{home}/my data/X",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder and the home, with the script that an install makes of pyproject.toml in bin/."""
    entry = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["scripts"][DISTRIBUTION]
    module, function = entry.split(":")
    scripts = {
        DISTRIBUTION: f"#!{sys.executable}\nfrom {module} import {function}\n{function}()\n",
        "record": '#!/bin/sh\nshift; IFS="|"; printf "%s\\n" "$*" >> "$HOME/recorded"\n',
    }
    (tmp_path / "bin").mkdir()
    for name, text in scripts.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    for name in ("my data/chats (1).jsonl", "my data/.hidden", "own/hw/rack.yaml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("# Our rack.\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


def offered(line):
    *before, start = line.split(" ")
    return offers(before, start)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ca", "cache.dir= cache.remote= cache.push= cache.push_private= cache.timeout_s= cache"),
        ("ctx_len=8 --json pl", "plan"),
        ("plan pl", ""),
        ("cache ", "ls show verify gc"),
        ("cache gc --max", "--max-size --max-age"),
        ("cache gc g", ""),
        ("completion z", "zsh"),
        ("--res", ""),
        ("generate --mul", ""),
        ("--force va", "validate"),
        ("serve --log-format ", "text json"),
        ("generate --prompt ", ""),
        ("mode=", "mode=combined mode=disaggregated"),
        ("cache.push=", "cache.push=true cache.push=false"),
        ("ctx_len=", "ctx_len=auto"),
        ("until=c", "until=calibrate until=compile"),
        ("precision=", "precision=fp32 precision=int8 precision=int4"),
        ("hw=ai100_ultra precision=m", "precision=mxfp6"),
        ("hw=ai100 precision=b", ""),
        ("hw=ai200 precision=b", "precision=bf16"),
        ("-m hw=cpu,ai100 precision=fp", "precision=fp16 precision=fp32"),
        ("hw.num_c", ""),
        ("hw=ai100 hw.num_c", "hw.num_cores="),
        ("hw=hexagon hw.chip=sc", "hw.chip=sc8380xp hw.chip=sc8480xp"),
        ("+model.use=re", "+model.use=rerank"),
        ("seq=s", "seq=short"),
        ("speculation.model=smoll", "speculation.model=smollm2_135m"),
        ("--config-dir own hw=r", "hw=rack"),
        ("model=./ow", "model=./own/"),
        ("cache.dir=ow", "cache.dir=own/"),
        ("prefixes=[ow", "prefixes=[own/"),
        ("pack --out=ow", "--out=own/"),
        ("evaluate.data=missing/", ""),
        ("nothing=", ""),
        ("genrate --pro", ""),
    ],
)
def test_what_may_follow_is_offered(home, line, expected):
    assert set(offered(line)) == set(expected.split())


def test_an_offer_has_the_first_sentence_of_its_description(home):
    assert offered("unt") == {"until=": "Only this stage and those that it needs are run"}
    assert offered("serve --por") == {"--port": "Listen on this port"}
    assert offered("rer") == {"rerank": "Rank documents by how well they answer a query"}
    assert offered("-cd own hw=r") == {"hw=rack": "Our rack"}


def test_hidden_files_are_offered_only_after_a_dot(home):
    assert list(offers(["--report"], "my data/")) == ["my data/chats (1).jsonl"]
    assert list(offers(["--report"], "my data/.")) == ["my data/.hidden"]


def test_completion_imports_nothing_heavy(home):
    script = """
import sys
from pipeline.cli.catalogue import command_names
from pipeline.cli.completion import offers
assert all(offers([name, "hw=cpu,ai100"], start) for name in command_names() for start in ("-", "hw."))
heavy = {"torch", "transformers", "onnx", "onnxruntime", "numpy", "hydra", "huggingface_hub", "starlette"}
sys.exit(sorted(heavy & {*sys.modules}) or 0)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize(
    "typed", [DISTRIBUTION, f"./bin/{DISTRIBUTION}", f"{Path(sys.executable).name} -m pipeline"]
)
def test_a_message_names_the_command_as_it_was_typed(home, monkeypatch, typed):
    monkeypatch.setenv("PATH", f"{home / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    line = f"{typed} plan --frobnicate; {typed} --locked; {typed} plan --help"
    ran = subprocess.run(["sh", "-c", line], capture_output=True, text=True, check=True)
    assert f"See `{typed} plan --help`." in ran.stderr and f"`{typed} lock [overrides]`" in ran.stderr
    assert ran.stdout.startswith(f"usage: {typed} plan ")


@pytest.mark.parametrize("words", [[], ["tcsh"], ["bash", "zsh"]])
def test_the_script_is_for_one_known_shell(cli, words):
    ran = cli("completion", *words)
    assert (ran.status, ran.stdout) == (2, "") and "Name one shell" in ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_in_a_real_shell(home, shell):
    flags, setup = SHELLS[shell]
    keyboard, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    # Opening the terminal in a new session makes it the shell's own.
    command = ["sh", "-c", f'exec "$@" <{os.ttyname(terminal)}', "sh", program(shell), *flags]
    process = subprocess.Popen(command, env=environment | {"TERM": "dumb"}, start_new_session=True, **streams)
    recorded, screen = home / "recorded", bytearray()

    def enter(keys):
        """Type a line that calls `record`, and return the arguments that it got."""
        recorded.write_text("")
        os.write(keyboard, f"{keys}\n".encode())
        deadline = time.monotonic() + 60
        while not (text := recorded.read_text()).endswith("\n"):
            assert time.monotonic() < deadline, screen.decode(errors="replace")
            if select.select([keyboard], [], [], 0.05)[0]:
                screen.extend(os.read(keyboard, 65536))
        return text.removesuffix("\n")

    try:
        enter(f"{setup}; record ready")
        # Ctrl-A goes to the start of the line, where `record` then takes the command's place.
        found = {keys: enter(f"{DISTRIBUTION} {keys}\x01record ") for keys in TYPED}
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(terminal)
    assert found == {keys: arguments.format(home=home) for keys, arguments in TYPED.items()}
