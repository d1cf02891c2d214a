import json
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import yaml

from stages.errors import InputError, StageError
from tests.stages.lib.targets.ai100.toy import compile_export, write_export


@pytest.fixture
def export(tmp_path):
    return write_export(tmp_path / "it's a $Wrapper")


@pytest.fixture
def build(export, sdk):
    def build(part="lang", precision="fp16", **hw):
        return compile_export(export, {"sdk_root": str(sdk.root), **hw}, part, precision)

    return build


def run_script(program, *arguments):
    command = [program / "compile.sh", *arguments]
    return subprocess.run(command, cwd=program.parents[1], capture_output=True, text=True, check=False)


def precisions(program):
    return {
        item["IOName"]: item["Precision"] for item in yaml.safe_load((program / "custom_io.yaml").read_text())
    }


def test_the_default_build_gives_the_contracts_argv_and_files(build, export, sdk):
    program = build()
    (graph,) = (Path(argument[3:]) for argument in sdk.calls[0] if argument.startswith("-m="))
    assert graph.parent == export and not graph.exists()
    assert sdk.calls == [
        [
            "qaic-compile",
            "-aic-hw",
            "-aic-hw-version=ai100",
            f"-m={graph}",
            "-retained-state",
            "-convert-to-fp16",
            "-aic-num-cores=16",
            "-aic-enable-depth-first",
            f"-network-specialization-config={program}/specializations.json",
            f"-custom-IO-list-file={program}/custom_io.yaml",
            f"-aic-binary-dir={program}/qpc",
        ]
    ]
    assert json.loads((program / "specializations.json").read_text())["specializations"] == [
        {"batch_size": "1", "seq_len": "128", "ctx_len": "4096"},
        {"batch_size": "1", "seq_len": "1", "ctx_len": "4096"},
    ]
    assert (
        (program / "custom_io.yaml")
        .read_text()
        .startswith(" - IOName: past_key.0\n   Precision: float16\n\n")
    )
    assert "Generated binary" in (program / "compile.log").read_text()
    assert not list(export.parent.rglob("leftover.txt"))


def test_every_option_reaches_the_compiler_alike_from_the_build_and_from_the_script(build, sdk):
    program = build(
        "decode",
        "mxfp6",
        num_cores=8,
        mos=1,
        sub_functions=True,
        mxint8_kv_cache=True,
        fp32_nodes=["largest"],
        extra_flags=["-ols=2"],
        decode={"num_devices": 2, "depth_first": True},
    )
    assert sdk.calls[0][6:-3] == [
        "-mxfp6-matmul",
        "-aic-num-cores=8",
        "-mos=1",
        "-aic-enable-depth-first",
        "-split-model-io",
        "-ols=2",
        "-sub-functions",
        f"-node-precision-info={program}/node_precision.yaml",
        f"-mdp-load-partition-config={program}/mdp_ts_2.json",
    ]
    assert json.loads((program / "mdp_ts_2.json").read_text())["connections"] == [
        {"devices": [0, 1], "type": "p2p"}
    ]
    assert precisions(program) == {
        "past_key.0": "mxint8",
        "past_key.0_RetainedState": "mxint8",
        "recurrent_state.1": "float16",
        "recurrent_state.1_RetainedState": "float16",
    }
    assert run_script(program, sdk.root).returncode == 0
    built, scripted = ([each for each in call if not each.startswith("-m=")] for call in sdk.calls)
    assert scripted == built
    assert not list(program.parent.glob(".*"))


def test_an_older_sdk_compiles_with_qaic_exec(build, sdk):
    sdk.install("1.17.2.0", "qaic-exec")
    assert run_script(build(), sdk.root).returncode == 0
    assert [call[:4] for call in sdk.calls] == [
        ["qaic-exec", "-aic-hw", "-aic-hw-version=2.0", "-compile-only"]
    ] * 2


@pytest.mark.parametrize(
    ("behaviour", "hw", "ending", "words"),
    [
        ("reject", {}, "exit status 255", "'/layer/Trilu'] is not supported"),
        ("well", {"extra_flags": ["-user-tiled"]}, "exit status 255", "Invalid option -user-tiled."),
        ("no binary", {}, "reported success, but wrote no programqpc.bin", "Reading ONNX"),
        ("empty binary", {}, "reported success, but wrote no programqpc.bin", "Reading ONNX"),
        ("deprecated", {}, "exit status 1", "Generated binary"),
    ],
)
def test_a_failure_shows_the_command_the_version_and_the_compilers_words(
    build, sdk, behaviour, hw, ending, words
):
    sdk.behave(behaviour)
    with pytest.raises(StageError) as raised:
        build(**hw)
    for part in ("SDK 1.22.2.0", ending, "-aic-num-cores=16", words):
        assert part in str(raised.value)


def test_ctrl_c_ends_the_compiler_and_its_children(build, sdk, monkeypatch):
    sdk.behave("hang")
    children = []

    def interrupted(process):
        while not (sdk.root / "child").exists():
            assert process.poll() is None
            time.sleep(0.02)
        children.extend([psutil.Process(process.pid), psutil.Process(int((sdk.root / "child").read_text()))])
        patch.undo()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(subprocess.Popen, "wait", interrupted)
        build()
    _, alive = psutil.wait_procs(children, timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_without_an_sdk_the_script_compiles_later_and_elsewhere(build, export, sdk, tmp_path):
    program = build(sdk_root=str(tmp_path))
    names = {path.name for path in program.iterdir()}
    assert names >= {"compile.sh", "custom_io.yaml", "program.onnx", "specializations.json"}
    assert "qpc" not in names
    program = shutil.move(export, tmp_path / 'else "where"') / program.name

    refused = run_script(program, tmp_path)
    assert (refused.returncode, "qaic-compile or qaic-exec" in refused.stderr) == (2, True)
    assert run_script(program, sdk.root).returncode == 0
    binary = (program / "qpc" / "programqpc.bin").read_bytes()
    sdk.behave("empty binary")
    assert run_script(program, sdk.root).returncode == 1
    assert (program / "qpc" / "programqpc.bin").read_bytes() == binary


def test_a_program_is_never_compiled_by_another_sdk_than_its_key_names(build, sdk, tmp_path):
    with pytest.raises(InputError, match=r"for SDK 1\.20.*is 1\.22\.2\.0"):
        build(sdk_version="1.20")
    with pytest.raises(InputError, match="cannot be compiled here"):
        build(sdk_version="1.20", sdk_root=str(tmp_path))
    assert not sdk.calls
