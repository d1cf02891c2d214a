"""The manual's examples are run, page by page, in an empty folder.

`sh` blocks give the commands, `python` blocks are executed, and a block that starts with a comment naming
a file is written there first. Blocks of any other kind are only for reading. A server runs until the end
of its page, on a free port that stands for 8000.
"""

import re
import shlex
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from PIL import Image

import pipeline
from tests.pipeline.server.running import as_command
from tests.support.adapters import write_adapter
from tests.support.checkpoints import miniature
from tests.support.manual import BLOCK, FILE, ROOT

PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"(?:\.venv/bin/)?python -m pipeline\b(.*)|make run(?: ARGS=([\"'])(.*)\2)?")
ELSEWHERE = re.compile(r"\w://|executor=ray|hw\.sdk_version|hw\.sdk=required")
STAND_IN = "model=llama"
CHEAPER = {
    STAND_IN: {"model", "model.source"},
    "ctx_len=512": {"ctx_len", "seq"},
    "image_sizes=[[64,96]]": {"image_sizes"},
}
"""Each is added to a command that sets none of these keys."""


def is_downloaded(model):
    preset = ROOT / "conf" / "model" / f"{model}.yaml"
    return "source" in yaml.safe_load(preset.read_text()) if preset.is_file() else "/" in model


def affordable(words):
    """Defaults give way to cheaper ones. Of a command that needs another machine, the config is checked."""
    models = [word.partition("=")[2] for word in words if re.match(r"model(\.source)?=", word)]
    if ELSEWHERE.search(" ".join(words)) or any(map(is_downloaded, ",".join(models).split(","))):
        return [*words, "--cfg", "job"]
    if {"cache", "--config-name", "--help", "--locked", "--program"} & set(words):
        return words
    given = {word.partition("=")[0] for word in words}
    cheaper = [override for override, keys in CHEAPER.items() if not keys & given]
    if models == ["qwen3_5_moe"] and "model.layers" not in given:
        cheaper.append("model.layers=3")  # The second half of its layers repeats the first.
    return words + cheaper + (["--repeats=1", "--warmup=0"] if "bench" in words else [])


def commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        if found := COMMAND.match(line):
            yield shlex.split(found[1] or found[3] or "", comments=True)


@pytest.fixture
def servers(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_the_examples_work(page, cli, servers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    if "pipeline cache " in page.read_text():  # It may delete what other tests share.
        monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path / "cache"))
    build = pipeline.build
    monkeypatch.setattr(pipeline, "build", lambda *words, **options: build(STAND_IN, *words, **options))
    Image.new("RGB", (640, 480), "teal").save("photo.jpg")
    Path("notes.txt").write_text("A build system skips the work that it has done before.\n" * 4)
    if "model.adapter=my-adapter" in page.read_text():
        write_adapter(miniature("llama", tmp_path), "my-adapter")
    names, server = {}, None
    for _, kind, indented in BLOCK.findall(page.read_text()):
        block = textwrap.dedent(indented)
        if file := FILE.match(block):
            Path(file[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(file[1]).write_text(block)
        elif kind == "python":
            block = block.replace("http://127.0.0.1:8000", server.url) if server else block
            exec(compile(block, page, "exec"), names)
        elif kind == "sh":
            for words in map(affordable, commands(block)):
                if "serve" in words and "--cfg" not in words:
                    if "--program" not in words:  # This process has imported what a build needs.
                        build(*(word for word in words if "=" in word))
                    server = servers.enter_context(as_command(*words))
                    continue
                ran = cli(*words)
                assert ran.status == 0, f"{shlex.join(words)}\n{ran.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
