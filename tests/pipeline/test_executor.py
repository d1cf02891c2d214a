import shutil
from collections import Counter

import pytest

import pipeline
from pipeline.building import preflight
from tests.pipeline.toy import ARTIFACTS, STAGES, artifacts, having, manifests, write_checkpoint


def test_a_build_runs_every_stage_and_the_next_runs_none(toy):
    first, second = toy.build(), toy.build()
    assert having("built", first) == having("cached", second) == STAGES
    assert sorted(toy.runs()) == sorted(STAGES)
    export, program = first.step("export"), first.step("compile")
    wrapper = toy.cache / "ToyForCausalLM" / f"ToyDecoderWrapper-{export.digest}"
    assert first.onnx_path == wrapper / "model.onnx"
    assert first.programs == {"lang_qpc_path": wrapper / f"qpc-{program.digest}" / "qpc"}
    assert first.step("validate").path.parent == program.path
    assert second.validation == {"ok": True, "summary": "the weights agree"}


def test_a_sweep_runs_what_its_builds_share_once(toy):
    result = toy.sweep("ctx_len=512,1024,2048")
    assert result.ok
    assert Counter(toy.runs()) == dict.fromkeys(STAGES, 1) | {"compile": 3, "validate": 3}
    assert [build.step("export").status for build in result.builds] == ["built", "cached", "cached"]
    assert len(list(toy.cache.rglob("model.onnx.data"))) == 1


def test_prefill_decode_and_vision_programs_are_validated_together(toy):
    write_checkpoint(toy.checkpoint, tower=True)
    build = toy.build("mode=disaggregated")
    assert list(build.programs) == ["lang_prefill_qpc_path", "lang_decode_qpc_path", "vision_qpc_path"]
    prefill, decode, vision = (path.parent for path in build.programs.values())
    assert prefill.parent == decode.parent
    assert vision.parent.name.startswith("ToyEncoderWrapper-")
    assert build.step("validate").path.parent == decode


def test_until_runs_only_what_that_stage_needs(toy):
    assert {step.stage for step in toy.build("until=compile").stages} == STAGES - {"reference", "validate"}


def test_a_copy_of_the_checkpoint_hits(toy):
    toy.build()
    copy = shutil.copytree(toy.checkpoint, toy.folder / "elsewhere")
    assert having("cached", toy.build(f"model={copy}")) == STAGES


def test_other_weights_in_the_same_folder_miss_but_keep_the_trace(toy):
    toy.build()
    changed = b"W" + toy.weights.read_bytes()[1:]
    toy.weights.write_bytes(changed)
    build = toy.build()
    assert having("cached", build) == {"transform"}
    assert build.step("export").reason == "1 weight file changed (model.safetensors)"
    assert build.onnx_path.with_suffix(".onnx.data").read_bytes() == changed


def test_another_tokenizer_gives_another_program_of_the_same_parts(toy):
    first = toy.build()
    (toy.checkpoint / "tokenizer.json").write_text("{}")
    assert toy.build().programs != first.programs
    assert toy.runs()[len(STAGES) :] == ["load", "reference", "validate"]


def test_failed_builds_do_not_stop_the_others(toy, toy_cli):
    toy.order(compile={"when": "ctx_len=1024", "fail": "stage"})
    ran = toy_cli("-m", "ctx_len=1024,99999,512,0", "--json")
    assert ran.status == 1
    assert [build["ok"] for build in ran.json["builds"]] == [False, False, True, False]
    statuses = {step["stage"]: step["status"] for step in ran.json["builds"][0]["stages"]}
    assert (statuses["export"], statuses["compile"], statuses["validate"]) == ("built", "failed", "skipped")
    as_it_happens, summary = ran.stderr.split("3 of 4 builds failed.")
    for name, cause in [
        ("1024", "compile was told to fail"),
        ("99999", "ctx_len is 99999"),
        ("0", "ctx_len is 0"),
    ]:
        assert f"ctx_len={name} failed: {cause}" in as_it_happens
        assert f"[ctx_len={name}] {cause}" in summary


def test_a_failure_is_not_cached_but_its_log_is_kept(toy):
    toy.order(compile={"fail": "stage"})
    (build,) = toy.sweep().builds
    assert str(next(toy.cache.glob("_state/logs/*compile.log"))) in build.error
    assert not [*toy.cache.rglob("*qpc-*"), *toy.cache.rglob("*prepared-*")]
    toy.order()
    assert "compile" in having("built", toy.build())


def test_a_bug_in_a_stage_is_one_line_and_a_saved_traceback(toy, toy_cli):
    toy.order(transform={"fail": "bug"})
    ran = toy_cli()
    assert ran.status == 1
    assert "transform lang failed with KeyError" in ran.stderr
    assert "Traceback" not in ran.stderr
    assert "toy_stages.py" in next(toy.cache.glob("_state/logs/*traceback.log")).read_text()


def test_a_failed_validation_exits_1_with_its_report_in_strict_json(toy, toy_cli):
    toy.order(validate={"invalid": True})
    ran = toy_cli("--json")
    assert ran.status == 1
    assert ran.json["builds"][0]["validation"] == {"ok": False, "max_error": None}


def test_a_checkpoint_that_changes_during_a_build_fails_it(toy):
    toy.order(export={"append_to": toy.weights})
    with pytest.raises(pipeline.StageError, match="changed during the build"):
        toy.build()
    assert not list(toy.cache.rglob("model.onnx.data"))


def test_force_rebuilds_one_stage_in_place(toy):
    toy.build()
    before = artifacts(toy.cache)
    build = toy.build(force="export")
    assert having("built", build) == {"export"}
    assert build.step("export").reason == "forced"
    assert artifacts(toy.cache) == before


def test_check_builds_again_and_names_the_file_that_differs(toy):
    toy.build(check=True)
    assert Counter(toy.runs()) == dict.fromkeys(STAGES, 2) | {"reference": 1, "validate": 1}
    before = artifacts(toy.cache)
    toy.order(export={"unsteady": True})
    with pytest.raises(pipeline.StageError, match=r"export lang is not reproducible.* in model\.onnx\. "):
        toy.build(check=True)
    assert artifacts(toy.cache) == before


def test_a_disk_that_is_too_small_stops_the_build_early(toy):
    write_checkpoint(toy.checkpoint, parameters=10**15)
    with pytest.raises(pipeline.StageError, match=r"needs about 4000000\.00 GB on the disk .* free"):
        toy.build()
    assert toy.runs() == ["load"]


def test_a_shortfall_of_memory_is_reported_before_the_work(toy, toy_cli, monkeypatch):
    monkeypatch.setattr(preflight, "available_memory", lambda: 2**20)
    stderr = toy_cli().stderr
    assert stderr.index("MB of memory, and 1.0 MB is available") < stderr.index("Building load")


def test_a_model_that_cannot_fit_the_cards_is_refused_before_export(toy):
    with pytest.raises(pipeline.InputError, match="devices"):
        toy.build("hw=ai100", "hw.device_memory_gib=0.00001")
    assert toy.runs() == ["load"]


def test_without_an_sdk_the_path_is_null_and_a_note_says_why(toy):
    build = toy.build("hw=ai100", f"hw.sdk_root={toy.folder}")
    assert build.programs == {"lang_qpc_path": None}
    assert any("No QPC was built" in note for note in build.notes)


def test_a_default_shrinks_to_the_model_and_a_typed_value_does_not(toy):
    write_checkpoint(toy.checkpoint, context=64)
    shapes = toy.build().provenance["settings"]
    assert (shapes["prefill_seq_len"], shapes["ctx_len"]) == (64, 64)
    with pytest.raises(pipeline.InputError, match="ctx_len=64 or less"):
        toy.build("ctx_len=4096")


@pytest.mark.parametrize("name", ["../../escape", "/etc", "_state", "..", "x" * 500])
def test_a_name_from_a_checkpoint_stays_inside_the_cache(toy, name):
    write_checkpoint(toy.checkpoint, architectures=[name])
    section = toy.build().step("export").path.resolve().parent
    assert section.parent == toy.cache
    assert not section.name.startswith("_")
    assert len(manifests(toy.folder)) == len(manifests(toy.cache)) == ARTIFACTS
