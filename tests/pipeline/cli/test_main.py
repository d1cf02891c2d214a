import errno
import io
import json
import os
import pty
import shlex
import subprocess
import sys

import pytest
import yaml

from pipeline.cli.main import main
from tests.pipeline.toy import REPOSITORY, STAGES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("ctx_length=512", "Unknown key ctx_length. Did you mean ctx_len?"),
        ("+ctxlen=512", "Did you mean ctx_len?"),
        ("-m ctxlen=1,2,3", "Did you mean ctx_len?"),
        ("modle=llama", "Did you mean model?"),
        ("model=qwen3_5_mo", "Did you mean qwen3_5_moe?"),
        ("hw=AI-100", "Did you mean ai100?"),
        ("seq=lnog", "Did you mean long?"),
        ("hw=ai100 hw.num_core=8", "Did you mean hw.num_cores?"),
        ("hw=ai100 num_cores=8", "Did you mean hw.num_cores?"),
        ("hw.num_cores=8", "Did you mean hw=ai100 hw.num_cores?"),
        ("precision=int5", "precision on cpu is fp32 or int8 or int4"),
        ("mode=disagregated", "Did you mean disaggregated?"),
        ("until=complie", "Did you mean compile?"),
        ("--force exprot", "Did you mean export?"),
        ("genrate --prompt x", "Did you mean generate?"),
        ("--jsno", "Did you mean --json?"),
        ("cache lss", "Did you mean ls?"),
        ("model=./no/such/folder", "The folder ./no/such/folder does not exist"),
        ("prefill_seq_len=256 ctx_len=128", "prefill_seq_len is 256, above the ctx_len of 128"),
        ("ctx_len=4k", "ctx_len must be a whole number"),
        ("ctx_len = 512", "no spaces around the ="),
        ("ctx_len=512,1024", "add -m"),
        ("model.source=/no/such,folder", """'model.source="/no/such,folder"'"""),
        ("cache.remote=nowhere://x", "nowhere://"),
        ("generate", "Give --prompt TEXT or --token-ids"),
        ("generate --token-ids 1,x", "Give whole numbers"),
        ("generate --token-ids 1,2,3,4,5 ctx_len=4", "The prompt has 5 tokens"),
        ("generate --token-ids 1 --temperature -1", "temperature is -1"),
        ("generate --token-ids 1 until=export", "needs compile"),
        ("generate --token-ids 1 -m ctx_len=8,16", "not a sweep"),
        ("pack", "--out"),
        ("--locked --lock-file /no/such.lock", "There is no /no/such.lock"),
    ],
)
def test_bad_input_gives_one_message_and_exit_2_before_any_stage(toy, toy_cli, arguments, message):
    ran = toy_cli(*shlex.split(arguments))
    assert (ran.status, ran.stdout, toy.runs()) == (2, "", [])
    (line,) = ran.stderr.splitlines()
    assert message in line


def test_json_tells_of_an_error_too(cli):
    ran = cli("ctxlen=1", "--json")
    assert ran.json == {"format": 1, "ok": False, "error": ran.stderr[len("Error: ") : -1], "builds": []}


def test_the_document_of_a_build(toy, toy_cli):
    document = toy_cli("--json", "ctx_len=512").json
    (build,) = document["builds"]
    assert (document["format"], document["ok"], build["ok"], build["error"]) == (1, True, True, None)
    assert build["overrides"][-1] == "ctx_len=512"
    export = next(step for step in build["stages"] if step["stage"] == "export")
    assert (export["part"], export["status"], len(export["key"])) == ("lang", "built", 16)
    assert build["onnx_path"] == f"{export['path']}/model.onnx"
    assert export["seconds"] >= 0


def test_the_summary_has_a_line_for_each_stage_the_verdict_and_the_paths(toy, toy_cli):
    lines, build = toy_cli().stdout.splitlines(), toy.build()
    assert {line.split()[0] for line in lines if " built " in line} == STAGES
    assert "Validation passed: the weights agree" in lines
    assert lines[-1].split() == ["lang_qpc_path", str(build.programs["lang_qpc_path"])]


def test_help_lists_commands_presets_and_examples(cli):
    ran = cli("--help")
    assert ran.status == 0
    for word in ("plan", "generate", "pack", "cache", "lock", "qwen3_5_moe", "ai100_ultra", "examples:"):
        assert word in ran.stdout
    assert "--max-new-tokens" in cli("generate", "-h").stdout


def test_cfg_prints_a_config_that_can_be_given_back(cli, tmp_path):
    printed = cli("hw=ai100", "model=llama", "ctx_len=512", "--cfg", "job").stdout
    assert yaml.safe_load(printed)["hw"]["num_cores"] == 16
    (tmp_path / "saved.yaml").write_text("defaults: [hw: ai100]\n" + printed)
    assert cli("--config-dir", tmp_path, "--config-name", "saved", "--cfg", "job").stdout == printed
    assert cli("--cfg", "job", "-p", "hw.target").stdout == "cpu\n"


def test_piped_output_is_plain_and_stray_prints_stay_out_of_the_json(toy):
    toy.order(export={"print": "a library's noise\n"})
    before = set(toy.folder.iterdir())
    stdout, stderr = toy.start(
        "--json", "-m", "model=checkpoint", "cache.dir=here", "ctx_len=8,16"
    ).communicate()
    assert json.loads(stdout)["ok"]
    assert "Building export lang\n" in stderr and "(first build)" not in stderr
    assert not {"\x1b", "\r"} & set(stderr)
    assert {path.name for path in set(toy.folder.iterdir()) - before} == {"here", "journal"}


def test_a_terminal_gets_live_progress(toy):
    gate = toy.folder / "gate"
    toy.order(export={"until": gate})
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "pipeline", *toy.arguments]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    build = subprocess.Popen(
        command, cwd=REPOSITORY, env=environment, stdout=subprocess.DEVNULL, stderr=theirs
    )
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # noqa: PTH123 (a descriptor)
        while block := terminal.read(4096):
            shown += block
            if b"1 of 2" in shown:
                gate.touch()
        raise OSError("only Linux raises at the end by itself")
    assert build.wait() == 0
    assert b"Building export lang" in shown
    assert b"\x1b[2K" in shown


def test_json_on_a_full_disk_gives_a_message_that_names_the_file(toy):
    stderr = io.StringIO()
    with open("/dev/full", "wb", buffering=0) as full:  # noqa: PTH123
        status = main([*toy.arguments, "--json"], io.TextIOWrapper(full, write_through=True), stderr)
    assert (status, stderr.getvalue().splitlines()[-1]) == (1, "Error: /dev/full: No space left on device.")


def test_a_report_on_a_full_disk_keeps_the_old_file(toy, toy_cli, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (report := toy.folder / "report.md").write_text("yesterday's")
    toy.build()
    monkeypatch.setattr(os, "fsync", full)
    ran = toy_cli("--report", report)
    assert (ran.status, ran.stderr) == (1, f"Error: {report}: No space left on device.\n")
    assert (report.read_text(), list(toy.folder.glob(".*"))) == ("yesterday's", [])
