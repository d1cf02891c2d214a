"""A program is its bytes: its path means one thing, and the vendor's compiler runs once for those bytes."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import pipeline
from pipeline.engine.cache import index
from tests.pipeline.toy import REPOSITORY, STAGES, having, write_checkpoint, write_snapshot
from tests.support.checkpoints import edit_json, miniature

SMALL = ("prefill_seq_len=16", "ctx_len=64")
CARD = ("hw=ai100", "hw.sdk_version=1.20")


class Notes(pipeline.Progress):
    def __init__(self):
        self.messages = []

    def note(self, message):
        self.messages.append(message)


def answer(path):
    with pipeline.load_program(path) as program:
        return program.generate("Hello", max_new_tokens=8).outputs[0].token_ids


@pytest.mark.slow
def test_an_upgrade_that_changes_no_bytes_keeps_the_programs_and_the_compile(sdk, tmp_path):
    for name in ("pipeline", "stages", "conf"):
        shutil.copytree(REPOSITORY / name, tmp_path / name)

    def run(*arguments):
        overrides = (
            "model=llama",
            "model.layers=1",
            "hw=ai100",
            f"hw.sdk_root={sdk.root}",
            "cache.dir=cache",
            *SMALL,
        )
        command = [sys.executable, "-m", "pipeline", *arguments, *overrides, "--json"]
        ran = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, capture_output=True)
        assert ran.returncode == 0, ran.stderr.decode()
        (build,) = json.loads(ran.stdout)["builds"]
        return {step["status"] for step in build["stages"]}, build["programs"]

    def append(line):
        for path in (tmp_path / "stages").rglob("*.py"):
            path.write_text(f"{path.read_text()}\n{line}\n")

    _, programs = run("lock")
    append("# A comment.")
    assert run("--locked") == ({"cached"}, programs)
    append("_UNUSED = 1")
    assert run() == ({"built"}, programs)
    assert (len(sdk.calls), len(list(tmp_path.glob("cache/*/*Wrapper-*")))) == (1, 1)


def test_checkpoints_that_differ_in_template_or_stop_tokens_share_all_but_the_program(build, sdk, tmp_path):
    def program(folder):
        card = "hw=ai100", f"hw.sdk_root={sdk.root}", "until=compile"
        return build(f"model={folder}", *card, *SMALL, f"cache.dir={tmp_path / 'cache'}").programs[
            "lang_qpc_path"
        ]

    first = miniature("llama", tmp_path)
    answers = {program(first): (original := answer(program(first)))}
    templated, stopping = (shutil.copytree(first, tmp_path / name) for name in ("templated", "stopping"))
    (templated / "chat_template.jinja").write_text("Say it again: {{ messages[0].content }}")
    edit_json(stopping / "generation_config.json", eos_token_id=[original[2]])
    answers |= {path: answer(path) for path in map(program, (templated, stopping))}
    assert len({tuple(tokens) for tokens in answers.values()}) == 3
    assert (len(sdk.calls), len(list(tmp_path.glob("cache/**/model.onnx.data")))) == (1, 1)
    assert len({path.stat().st_ino for path in tmp_path.glob("cache/**/programqpc.bin")}) == 1
    assert {path: answer(path) for path in answers} == answers
    shutil.rmtree(tmp_path / "cache/_state")
    assert {path: answer(path) for path in answers} == answers


def test_a_damaged_pack_is_refused_and_a_whole_one_is_hashed_once(cli, tmp_path, monkeypatch):
    assert cli("pack", "model=llama", "seq=short", "--out", tmp_path / "out").status == 0
    pack = shutil.copytree(tmp_path / "out", tmp_path / "copy")
    hashed, hash_file = [], index.hash_file
    monkeypatch.setattr(index, "hash_file", lambda path, *rest: hashed.append(path) or hash_file(path, *rest))
    monkeypatch.setattr(index, "SETTLED_NS", 0)
    weights = pack / "language/model.onnx.data"
    assert answer(pack) == answer(pack) == answer(tmp_path / "out")
    assert [path for path in hashed if path.name == weights.name] == [weights]
    with weights.open("r+b") as file:
        file.seek(2**16)
        file.write(bytes(4096))
    with pytest.raises(pipeline.BuildError, match=r"model\.onnx\.data does not match its digest"):
        pipeline.load_program(pack)


def test_forcing_a_program_that_this_process_has_open_is_an_error(build):
    overrides = "model=llama", "seq=short", "until=compile"
    with pipeline.load_program(build(*overrides).programs["lang_qpc_path"]):
        for stage in ("compile", "export"):
            with pytest.raises(pipeline.InputError, match="Close the program first"):
                build(*overrides, force=stage)
    assert having("built", build(*overrides, force="compile")) == {"compile"}


def test_provenance_names_the_checkpoint_the_settings_the_tools_and_the_verdict(toy, toy_cli, hub):
    write_snapshot(hub, "a" * 40, b"weights")
    overrides = "model=Owner/Toy", *CARD, "hw.num_cores=8", "ctx_len=512", "mode=disaggregated"
    (build,) = toy_cli(*overrides, "--json").json["builds"]
    shutil.rmtree(toy.cache / "_state")
    for path in build["programs"].values():
        assert toy_cli("cache", "show", path, "--json").json["provenance"] == build["provenance"]
    checkpoint, settings, tools, verdict, adapter, others, missed, adapters = build["provenance"].values()
    assert (adapter, others, missed, adapters) == (None, [], [], {})
    assert (checkpoint["id"], checkpoint["commit"]) == ("Owner/Toy", "a" * 40)
    assert checkpoint["digests"].keys() == {"config.json", "model.safetensors"}
    assert (settings["ctx_len"], settings["precision"], settings["hw"]["decode"]["num_cores"]) == (
        512,
        "fp16",
        8,
    )
    assert (tools["sdk"], {"torch", "onnx", "qpc-pipeline"} <= tools.keys()) == ("1.20", True)
    assert (verdict["ok"], verdict["summary"]) == (True, "the weights agree")


def test_a_pack_carries_its_provenance(cli, tmp_path):
    (build,) = cli("pack", "model=llama", "seq=short", "--out", tmp_path, "--json").json["builds"]
    shown = cli("cache", "show", tmp_path, f"cache.dir={tmp_path / 'none'}", "--json").json
    assert shown["provenance"] == build["provenance"]
    assert json.loads((tmp_path / "validation.json").read_text()) == build["validation"]


def test_a_file_that_the_compilers_flags_name_counts_by_its_content(toy):
    one, other = toy.folder / "one.json", toy.folder / "other.json"

    def compiles(path, text):
        path.write_text(text)
        toy.build(*CARD, f"hw.extra_flags=['-custom-config={path}']")
        return toy.runs().count("vendor")

    assert [compiles(one, "a"), compiles(one, "a"), compiles(one, "b"), compiles(other, "b")] == [1, 1, 2, 2]


def test_what_reads_changed_bytes_runs_again(toy):
    first = toy.build()
    toy.order(export={"unsteady": True})
    second = toy.build(force="export")
    assert having("built", second) == {"export", "compile", "validate"}
    assert second.programs != first.programs
    assert (first.programs["lang_qpc_path"] / "model.onnx").exists()
    assert toy.build().programs == second.programs


def test_a_lock_file_finds_its_binary_after_the_key_has_led_to_another(toy, toy_cli):
    toy.order(vendor={"unsteady": True})
    path, remote = toy.folder / "pipeline.lock", f"cache.remote={toy.folder / 'remote'}"
    (locked,) = toy_cli("lock", *CARD, remote, "--lock-file", path, "--json").json["builds"]
    assert str(toy.build(*CARD, remote, force="compile").programs["lang_qpc_path"]) not in str(locked)
    for cache in (toy.cache, toy.folder / "second"):
        program = toy.build(remote, f"cache.dir={cache}", locked=path).programs["lang_qpc_path"]
        assert locked["programs"]["lang_qpc_path"].endswith(str(program.relative_to(cache)))
    with pytest.raises(pipeline.StageError, match=r"other bytes in qpc/programqpc\.bin"):
        toy.build(f"cache.dir={toy.folder / 'alone'}", locked=path)


def test_a_damaged_binary_is_compiled_again_and_leaves_nothing_behind(toy, toy_cli):
    toy.order(vendor={"unsteady": True})
    (binary,) = toy.build(*CARD).programs["lang_qpc_path"].iterdir()
    binary.write_text("x" * 64)
    assert toy.build(*CARD).step("compile").reason == "damaged: qpc/programqpc.bin has changed"
    assert len(list(toy.cache.glob("_stages/binary-*/qpc"))) == 1


def test_the_first_build_of_a_model_is_not_compared_with_another_of_its_family(toy):
    toy.build()
    other = toy.build(f"model={write_checkpoint(toy.folder / 'other', b'other weights')}")
    assert {step.reason for step in other.stages if step.status == "built"} == {"first build"}
    assert having("built", other) == STAGES - {"transform"}
