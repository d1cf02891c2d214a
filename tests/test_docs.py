"""The manual is followed page by page, as its reader would, in an empty folder.

Every line of an `sh` block is run, a `python` block is executed, and a block that starts with a comment
naming a file is written there. Miniatures stand in for published models, and a server runs until the end of
its page, on a free port of loopback. Of our commands in a `console` block, only the config is checked.
"""

import io
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from PIL import Image

import pipeline
from tests.pipeline.server.running import as_command
from tests.stages.lib.targets.conftest import adapter  # noqa: F401 (a fixture)
from tests.support.adapters import write_adapter
from tests.support.checkpoints import miniature
from tests.support.manual import BLOCK, PAGES, ROOT, WRITTEN, blocks, write_file

TUTORIALS = [ROOT / "README.md", ROOT / "docs/first-hour.md", *sorted(ROOT.glob("docs/guides/*.md"))]
MOST_WORDS = 25_000
OURS = re.compile(r"(?:qpc-|python -m )pipeline\b(.*)|make run(?: ARGS=([\"'])(.*)\2)?$")
STAND_IN = "model=llama"
IN_PLACE_OF = {
    "model=qwen3_5_35b_a3b": "model=qwen3_5_moe",
    "model=smolvlm_256m": "model=qwen3_vl_moe",
    "ctx_len=32768": "ctx_len=512",
    "0.0.0.0": "127.0.0.1",
}
CHEAPER = {STAND_IN: {"model"}, "ctx_len=512": {"ctx_len", "seq"}, "image_sizes=[[64,96]]": {"image_sizes"}}
"""Each is added to a command that sets none of these keys."""


def name_of(page):
    return str(page.relative_to(ROOT))


def lines(block):
    return block.replace("\\\n", " ").splitlines()


def our_words(line):
    """Return the arguments of one of our commands, or None for any other line."""
    if found := OURS.match(line):
        return shlex.split(os.path.expandvars(found[1] or found[3] or ""), comments=True)
    return None


def is_published(word):
    key, _, model = word.partition("=")
    preset = ROOT / "conf/model" / f"{model}.yaml"
    return key == "model" and (
        "source" in yaml.safe_load(preset.read_text()) if preset.is_file() else "/" in model
    )


def affordable(words):
    """Return the command with a miniature for its model, and with cheaper defaults."""
    words = [IN_PLACE_OF.get(word, STAND_IN if is_published(word) else word) for word in words]
    if {"cache", "doctor", "translate", "--config-name", "--locked", "--program"} & set(words):
        return words
    given = {word.partition("=")[0] for word in words}
    words += [override for override, keys in CHEAPER.items() if not keys & given]
    if "model=qwen3_5_moe" in words:
        words.append("model.layers=3")  # The second half of its layers repeats the first.
    return words + (["--repeats=1", "--warmup=0"] if "bench" in words else [])


class Reader:
    """Does what a page says."""

    def __init__(self, request, servers):
        self.fixture, self.servers = request.getfixturevalue, servers
        self.patch, self.url, self.names = self.fixture("monkeypatch"), "", {}

    def follow(self, kind, block):
        if write_file(block, Path()):
            return
        if kind == "python":
            exec(self.with_server(block), self.names)
        elif kind == "sh":
            for line in lines(block):
                self.type(line)
        elif kind == "console":  # These need root or a registry. test_deployment.py tries the files.
            assert all(any(Path("live").glob(file)) for file in re.findall(r"deploy/\S+", block))
        elif kind == "yaml":
            self.patch.setenv("REMOTE", "team-cache")
            self.patch.setenv("PUSH", "false")
            (line,) = re.findall(r"run: (qpc-pipeline .*)", block)
            self.type(line)

    def type(self, line):
        if (words := our_words(line)) is not None:
            self.run(affordable(words))
        elif found := re.fullmatch(r"export (\w+)=(\S+)", line):
            self.patch.setenv(*found.groups())
        elif found := re.fullmatch(r"pip install --editable '\.\[(\w+)\]'", line):  # The tests have them all.
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert found[1] in project["optional-dependencies"]
        elif line != "source .venv/bin/activate":
            if "/opt/qti-aic" in line:
                line = line.replace("/opt/qti-aic", shlex.quote(str(self.fixture("sdk").root)))
            line = self.with_server(line).replace("curl ", "curl --fail ")
            subprocess.run(["bash", "-euc", line], check=True)

    def run(self, words):
        if "hw=gpu" in words:
            self.fixture("adapter")
        if words[0] == "serve":
            if "--program" not in words:  # This process has imported what a build needs.
                self.run([word for word in words if "=" in word])
            server = self.servers.enter_context(as_command(*words))
            self.url = server.url
            self.patch.setenv("SERVER_PID", str(server.process.pid))
            return
        self.patch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n/exit\n")))
        ran = self.fixture("cli")(*words)
        assert ran.status == 0, f"{shlex.join(words)}\n{ran.stdout}\n{ran.stderr}"

    def with_server(self, text):
        return text.replace("http://127.0.0.1:8000", self.url)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in WRITTEN if {"sh", "python"} & dict(blocks(page)).keys()], ids=name_of
)
def test_the_examples_work(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    build = pipeline.build
    monkeypatch.setattr(pipeline, "build", lambda *words, **options: build(STAND_IN, *words, **options))
    Image.new("RGB", (128, 96), "teal").save("photo.jpg")
    Path("notes.txt").write_text("A build system skips the work that it has done before.\n" * 4)
    shutil.copy(ROOT / "LICENSE", tmp_path)
    if "my-adapter" in page.read_text():
        write_adapter(miniature("llama", tmp_path), "my-adapter")
    with ExitStack() as servers:
        reader = Reader(request, servers)
        for kind, block in blocks(page):
            reader.follow(kind, block)


@pytest.mark.parametrize("page", WRITTEN, ids=name_of)
def test_commands_that_are_only_shown_are_valid_and_in_no_tutorial(page, cli):
    shown = [line for kind, block in blocks(page) if kind == "console" for line in lines(block)]
    for words in filter(None, map(our_words, shown)):
        assert page not in TUTORIALS, "Put the command in an `sh` block, so that it is run."
        ran = cli(*words, "--cfg", "job")
        assert ran.status == 0, f"{shlex.join(words)}\n{ran.stderr}"


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """Return those that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def leads_somewhere(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(*link)] == []


def test_the_pages_that_the_source_names_exist():
    patterns = ("pipeline/**/*.py", "stages/**/*.py", "conf/**/*.yaml", "Makefile")
    texts = [path.read_text() for pattern in patterns for path in ROOT.glob(pattern)]
    named = {found for text in texts for found in re.findall(r"\b(docs/[\w/-]+\.md)#?([\w-]*)", text)}
    assert named and [each for each in named if not leads_somewhere(ROOT / each[0], each[1])] == []


def test_every_page_is_linked_from_another():
    linked = {path for page in WRITTEN for path, _ in links(page) if path != page}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in WRITTEN) < MOST_WORDS
