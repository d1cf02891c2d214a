"""What commit 90d41ee offered keeps working: its names, flags, config keys, JSON and example stage."""

import csv
import dataclasses
import inspect
import json
import re
import shutil
from functools import reduce
from pathlib import Path

import pytest
import yaml

import pipeline
from pipeline.cli import arguments
from pipeline.config.composition import Composer

HERE = Path(__file__).parent
SURFACE = yaml.safe_load((HERE / "surface.yaml").read_text())
NOW_CHOSEN = {"hw.depth_first": None}
"""Unless it is given, it is now on except for a program that only prefills."""
MODEL = ("model=llama", "seq=short")


def keywords(function):
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def has(fields, names):
    return set(names.split()) <= set(fields)


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_each_command_has_its_flags(command):
    _, parsed = arguments.parse([command, "--help"])
    assert has(parsed.parser.flags(), SURFACE["flags"][command])


def test_presets_and_config_keys_keep_their_defaults(cli):
    for group, names in SURFACE["presets"].items():
        assert has(Composer().presets(group), names)
    for hw, defaults in SURFACE["config"].items():
        config = yaml.safe_load(cli(f"hw={hw}", "--cfg", "job").stdout)
        for key, default in defaults.items():
            assert reduce(dict.get, key.split("."), config) == NOW_CHOSEN.get(key, default), key
    assert cli("hw=ai100", "hw.depth_first=false", "--cfg", "job", "-p", "hw.depth_first").stdout == "false\n"


def test_the_python_names():
    assert has(keywords(pipeline.build), "multirun config_dir config_name force check locked progress")
    assert has(keywords(pipeline.load_program), "path threads device_ids sdk_root progress")
    for kind, fields in {
        pipeline.Result: "builds",
        pipeline.Build: "overrides model stages onnx_path programs validation notes failure",
        pipeline.Step: "stage part key status path seconds size reason",
    }.items():
        assert [field.name for field in dataclasses.fields(kind)][: len(fields.split())] == fields.split()
    assert issubclass(pipeline.UnsupportedError, pipeline.InputError)
    assert issubclass(pipeline.ValidationError, pipeline.StageError)
    assert {pipeline.InputError.__base__, pipeline.StageError.__base__} == {pipeline.BuildError}
    assert pipeline.ValidationError("It is wrong.", {"ok": False}).report == {"ok": False}


def test_a_program_and_what_it_generates(build):
    with pipeline.load_program(build(*MODEL).programs["lang_qpc_path"]) as program:
        defaults = {"images": (), "max_new_tokens": None, "seed": 0}
        defaults |= {"chat": True, "ignore_stop": False, "on_text": None}
        assert defaults.items() <= keywords(program.generate).items()
        assert (program.ctx_len, program.slots) == (512, 1)
        assert program.logits([[1, 2]]).shape == (1, program.vocab_size)
        assert ("CPU" in program.runner, "miniature" in program.notes[0]) == (True, True)
        generation = dataclasses.asdict(program.generate("Hello", max_new_tokens=2))
    assert has(generation, "outputs metrics notes")
    assert has(generation["outputs"][0], "token_ids text")
    assert has(generation["metrics"], "ttft_s decode_tokens_per_s total_tokens_per_s e2e_s")


def test_the_json_the_csv_and_the_paths(cli, tmp_path):
    document = cli(*MODEL, "--json", "--report", tmp_path / "report.csv").json
    (build,) = document["builds"]
    assert (document["format"], build["validation"]["format"]) == (1, 1)
    assert has(build, "overrides ok error model stages onnx_path programs validation notes")
    stages = sorted(step["stage"] for step in build["stages"])
    assert stages == ["compile", "export", "load", "reference", "transform", "validate"]
    assert has(build["stages"][0], "stage part key status path seconds size reason")
    assert has(build["validation"], "ok summary runner layerwise max_error max_kl covered not_covered notes")
    assert has(build["validation"], "tolerance kl top1 kl_tokens kl_after_images kl_is_estimate experts")
    assert "peak_activation" in build["validation"]
    layout = r"/LlamaForCausalLM/LlamaDecoderWrapper-[0-9a-f]{16}/qpc-[0-9a-f]{16}/qpc$"
    assert re.search(layout, build["programs"]["lang_qpc_path"])
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert has(
        row, "build model target precision batch_size prefill_seq_len ctx_len full_batch_size ok error"
    )
    assert has(row, "weights_bytes state_bytes validation_ok validation_kl compile_lang_status load_s notes")
    assert (row["precision"], row["validation_ok"]) == ("fp32", "True")


def test_the_example_of_a_stage_runs_unchanged(build, monkeypatch):
    monkeypatch.syspath_prepend(HERE / "team")
    built = build(*MODEL, "until=census", config_dir=HERE / "team")
    census = built.step("census").path
    assert (census.parent, census.name[:7]) == (built.onnx_path.parent, "census-")
    assert len(json.loads((census / "census.json").read_text())) == 5
    again = build(*MODEL, config_dir=HERE / "team")
    assert (again.step("census").status, again.validation["ok"]) == ("cached", True)


@pytest.mark.parametrize("name", ["evaluate", "calibrate"])
def test_a_users_stage_with_a_name_of_ours_is_refused(cli, tmp_path, name):
    (tmp_path / "stages").mkdir()
    shutil.copy(HERE / "team/stages/census.yaml", tmp_path / f"stages/{name}.yaml")
    ran = cli(*MODEL, "--config-dir", tmp_path)
    assert (ran.status, f"stages/{name} has the name of a built-in stage. Rename it" in ran.stderr) == (
        2,
        True,
    )


def test_an_import_that_would_count_in_no_key_is_refused(cli, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(HERE / "team")
    declared = shutil.copytree(HERE / "team/stages", tmp_path / "stages") / "census.yaml"
    declared.write_text(declared.read_text() + 'imports: ["stages.lib.targets.{target}"]\n')
    ran = cli(*MODEL, "--config-dir", tmp_path)
    assert (ran.status, "imports has stages.lib.targets.{target}, which" in ran.stderr) == (2, True)
