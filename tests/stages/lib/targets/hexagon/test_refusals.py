"""What cannot be built gets its cause and its remedy, and leaves no binary in the cache."""

import json
from dataclasses import replace
from importlib.metadata import PackageNotFoundError

import pytest

from stages.lib.targets.hexagon import installation, options
from stages.lib.targets.hexagon.target import TARGET

ONE_LAYER = ("model=llama", "model.layers=1", "hw=hexagon", "prefill_seq_len=16", "ctx_len=32")


@pytest.fixture
def without_the_extra(monkeypatch):
    def version(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(installation, "version", version)


def stored(cache):
    return {json.loads(path.read_text())["stage"] for path in cache.rglob("manifest.json")}


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("hw.chip=qcs9057", "hw.chip cannot be 'qcs9057'. Did you mean qcs9075?"),
        (
            "hw.chip=QCS6490",
            "has no fp16, which every program computes in. Build for its processor with hw=cpu",
        ),
        ("hw.binary_size=large", "Cannot read the size 'large'"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_is_built(cli, tmp_path, setting, words):
    ran = cli(*ONE_LAYER, setting, f"cache.dir={tmp_path}")
    assert ran.status == 2 and words in " ".join(ran.stderr.split()) and not stored(tmp_path)


def test_a_missing_extra_is_refused_before_anything_is_built(cli, tmp_path, without_the_extra):
    ran = cli(*ONE_LAYER, f"cache.dir={tmp_path}")
    assert ran.status == 2 and "pip install '.[hexagon]'" in ran.stderr and not stored(tmp_path)


def test_doctor_names_a_missing_extra(tmp_path, without_the_extra):
    (check,) = TARGET.checks(options.Settings(), tmp_path)
    assert check.status == "warning" and "[hexagon]" in check.remedy


def test_doctor_compiles_and_runs_a_norm(tmp_path, compiler):
    assert [check.status for check in TARGET.checks(options.Settings(), tmp_path)] == ["ok", "warning", "ok"]


@pytest.mark.slow
def test_a_graph_that_the_compiler_rejects_leaves_no_binary(cli, compiler, monkeypatch, tmp_path):
    # The compiler does not know this chip, and so takes no node.
    monkeypatch.setitem(options.CHIPS, "sc8380xp", replace(options.CHIPS["sc8380xp"], soc_model=999))
    ran = cli(*ONE_LAYER, "until=compile", f"cache.dir={tmp_path}")
    assert ran.status == 1 and "Traceback" not in ran.stderr
    assert "Qualcomm's compiler failed" in ran.stderr and "build with hw=cpu" in ran.stderr
    assert "compile_vendor" not in stored(tmp_path) and "compile_prepare" in stored(tmp_path)
    assert not [*tmp_path.rglob("*.bin"), *tmp_path.rglob(".compiling-*")]
