"""What each release stored still opens. write_archive.py says what is in the archives."""

import json
import re
import shlex
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

import pipeline
from tests.pipeline.server.running import in_thread
from tests.pipeline.toy import manifests, write_snapshot
from tests.released.write_archive import BUILD, COMMIT
from tests.support.hub import configure

RANDOM = "validate.random_weights=true"


@pytest.fixture(params=[1, 2], ids="format {}".format)
def format(request):
    return request.param


@pytest.fixture(autouse=True)
def tokens(format, tmp_path, monkeypatch):
    """Unpack the archive into the working folder, and give what each of its programs generated."""
    with tarfile.open(Path(__file__).with_name(f"format{format}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    configure(monkeypatch, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE=True)
    return json.loads(Path("tokens.json").read_text())


def generated(path, **options):
    with pipeline.load_program(path, **options) as program:
        return program.generate("once upon a time", max_new_tokens=12, ignore_stop=True).outputs[0].token_ids


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_every_program_and_pack_gives_the_same_tokens(tokens):
    assert len(tokens) == 5
    assert {path: generated(path) for path in tokens} == tokens


def test_a_cache_is_listed_shown_verified_and_collected(cli, format):
    def cache(*words):
        return cli("cache", *words, "cache.dir=cache", "--json")

    entries = cache("ls").json["entries"]
    assert [Path(entry["path"]) for entry in entries] == manifests(Path("cache").absolute())
    assert {(entry["model"], entry["problem"]) for entry in entries} == {("Owner/Tiny@aaaaaaaa", None)}
    program = next(entry for entry in entries if entry["stage"] == "compile")
    shown = cache("show", program["key"]).json
    assert shown["recipe"]["options"]["shapes"]["ctx_len"] == 64
    assert shown["provenance"] is None if format == 1 else shown["provenance"]["verdict"]["ok"]
    assert cache("verify").status == 0
    with pipeline.load_program(program["path"]):
        cache("gc", "--max-size=0")
    assert generated(program["path"])
    Path(program["path"], "program.json").write_text("{}")
    damaged = [entry["key"] for entry in cache("verify").json["damaged"]]
    assert program["key"] in damaged and len(damaged) == format  # Format 2 links the file to a second entry.
    cache("gc", "--max-size=0")
    assert [path for path in contents("cache") if not {"index", "locks"} & {*path.parts}] == []


def test_new_builds_share_the_cache_and_the_remote_and_change_nothing_old(cli, build, tokens):
    old = contents("cache") | contents("remote")
    built = build(*BUILD, RANDOM, "cache.remote=remote")
    assert generated(built.programs["lang_qpc_path"]) == tokens["pack-cpu"]
    assert cli("cache", "gc", "cache.dir=cache").status == 0
    assert old.items() <= (contents("cache") | contents("remote")).items()
    assert {path: generated(path) for path in tokens} == tokens
    fetched = build(*BUILD, RANDOM, "cache.remote=remote", "cache.dir=b")
    assert {step.status for step in fetched.stages} == {"fetched"}


def test_a_pack_compiles_through_its_script_and_is_checked(cli, sdk, tokens, format):
    subprocess.run(["pack-ai100/compile.sh", sdk.root], check=True)
    sdk.plug_in()
    assert generated("pack-ai100", sdk_root=str(sdk.root)) == tokens["pack-ai100"]
    assert (cli("cache", "show", "pack-cpu", "--json").json["provenance"] is None) == (format == 1)
    weights = Path("pack-cpu/language/model.onnx.data")
    weights.write_bytes(bytes(4096) + weights.read_bytes()[4096:])
    with pytest.raises(pipeline.BuildError, match="does not match its digest"):
        pipeline.load_program("pack-cpu")


def test_a_lock_file_applies_and_each_difference_is_named(cli, tmp_path):
    write_snapshot(tmp_path / "other", "b" * 40, b"a later commit, which no stage could read")
    repository = tmp_path / "hub/models--Owner--Tiny"
    shutil.copytree(tmp_path / "other/models--Owner--Toy", repository, dirs_exist_ok=True)
    ran = cli("--locked", "cache.dir=cache", "batch_size=2")
    lines = [line.strip().split(": ", 1) for line in ran.stderr.splitlines() if line.startswith("  ")]
    assert (ran.status, len(dict(lines))) == (2, 6)
    assert any(label == "compile lang" and "batch_size 1 -> 2" in found for label, found in lines)
    assert len({label for label, found in lines if re.search(r"(source files|\.py) changed", found)}) == 6
    assert "weight file" not in ran.stderr
    command = shlex.split(ran.stderr.split("`")[-2])
    assert f"model.revision={COMMIT}" in command
    assert cli(*command[3:], RANDOM, "cache.dir=cache").status == 0
    assert cli("--locked", "cache.dir=cache").status == 0


def test_a_pack_is_served(tokens):
    with pipeline.load_program("pack-cpu") as program, in_thread(program) as server:
        asked = {"model": "tiny", "prompt": "once upon a time", "max_tokens": 12, "temperature": 0}
        (choice,) = server.client.completions.create(**asked, extra_body={"ignore_eos": True}).choices
        assert choice.text.strip() == program.codec.decode(tokens["pack-cpu"]).strip()


@pytest.mark.parametrize("format", [2])
def test_a_failure_on_record_is_refused_and_a_missed_budget_is_not():
    programs = {
        json.loads(path.read_text())["precision"]: path.parent
        for path in Path().glob("judged/*/*/qpc-*/program.json")
    }
    with pytest.raises(pipeline.ValidationError, match=r"failed validation .* not finite"):
        pipeline.load_program(programs["fp32"])
    with pipeline.load_program(programs["int4"]) as program:
        assert "missed a budget" in " ".join(program.notes)
