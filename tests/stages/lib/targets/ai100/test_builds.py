"""Whole builds for the card, with the stand-in SDK and without any."""

import json
import re
from pathlib import Path

import pytest

SMALL = ("hw=ai100", "prefill_seq_len=16", "ctx_len=256")


def built(build):
    return [
        " ".join(filter(None, (s["stage"], s["part"]))) for s in build["stages"] if s["status"] == "built"
    ]


@pytest.mark.slow
def test_without_an_sdk_a_build_validates_and_says_that_there_is_no_qpc(cli, tmp_path):
    ran = cli("model=qwen3_5_moe", "hw=ai100", f"hw.sdk_root={tmp_path}", "--json")
    (build,) = ran.json["builds"]
    assert (ran.status, build["validation"]["ok"]) == (0, True)
    assert build["programs"] == {"lang_qpc_path": None, "vision_qpc_path": None}
    assert "No QPC was built" in ran.stderr
    assert "ONNX Runtime" in build["validation"]["runner"]
    assert {"an image that spans chunks", "an image of every compiled size"} <= {
        *build["validation"]["covered"]
    }
    for program in (Path(step["path"]) for step in build["stages"] if step["stage"] == "compile"):
        assert (program / "compile.sh").is_file() and not (program / "qpc").exists()


@pytest.mark.parametrize("sweep", [[], ["-m", "hw.num_cores=8,16"]])
def test_a_summary_without_an_sdk_cannot_be_mistaken_for_a_compile(cli, tmp_path, sweep):
    words = ("model=llama", *SMALL, "until=compile", f"hw.sdk_root={tmp_path}")
    assert cli(*sweep, *words, "--report", tmp_path / "summary.md").status == 0
    text = (tmp_path / "summary.md").read_text()
    assert "no qpc was compiled" in text.split("\n\n")[1].lower()
    assert "inputs only" in text and "succeeded" not in text


def test_a_required_sdk_that_is_missing_fails_at_once(cli, tmp_path):
    ran = cli(
        "model=llama", "hw=ai100", "hw.sdk=required", f"hw.sdk_root={tmp_path}", f"cache.dir={tmp_path}"
    )
    assert (ran.status, list(tmp_path.iterdir())) == (2, [])


def test_three_programs_are_compiled_and_validated_together_on_the_card(cli, sdk):
    sdk.plug_in(3)
    settings = (
        "mode=disaggregated",
        "precision=mxfp6",
        "image_sizes=[[64,96]]",
        "hw.vision.depth_first=false",
    )
    ran = cli("model=qwen3_vl_moe", "model.layers=2", *SMALL, *settings, f"hw.sdk_root={sdk.root}", "--json")
    assert ran.status == 0, ran.stderr
    (build,) = ran.json["builds"]
    assert "Cloud AI 100 (device" in build["validation"]["runner"]
    prefill, decode, vision = (
        Path(build["programs"][f"{name}_qpc_path"]) for name in ("lang_prefill", "lang_decode", "vision")
    )
    assert prefill != decode and prefill.parents[1] == decode.parents[1]
    for path, half in ((prefill, "Decoder"), (decode, "Decoder"), (vision, "Encoder")):
        layout = rf".*/Qwen3VLMoeForConditionalGeneration/Qwen3VLMoe{half}Wrapper-\w{{16}}/qpc-\w{{16}}/qpc"
        assert re.fullmatch(layout, path.as_posix()) and (path / "programqpc.bin").is_file()
    flags = {"-retained-state", "-mxfp6-matmul", "-aic-enable-depth-first"}
    assert sorted(sorted(flags.intersection(call)) for call in sdk.calls) == [
        [],
        ["-aic-enable-depth-first", "-mxfp6-matmul", "-retained-state"],
        ["-mxfp6-matmul", "-retained-state"],
    ]


def test_sweeps_over_shapes_and_cards_export_each_half_once(cli, tmp_path):
    model = ("model=qwen3_vl_moe", "model.layers=1")
    common = (*model, "hw=ai100", f"cache.dir={tmp_path}", "until=compile", "--json")
    contexts = cli("-m", *common, "ctx_len=512,4096").json["builds"]
    assert {"export lang", "export vision", "compile vision"} <= set(built(contexts[0]))
    assert built(contexts[1]) == ["compile lang", "compile vision"]  # The tower's program names another half.
    assert len(list(tmp_path.glob("*/*EncoderWrapper-*/prepared-*"))) == 1
    others = cli("-m", *common, "hw.num_cores=8,16", "hw.num_devices=1,4", "image_sizes=[[64,64]]").json[
        "builds"
    ]
    assert [built(build) for build in others] == [["compile lang", "compile vision"]] * 4
    assert len(list(tmp_path.rglob("model.onnx.data"))) == 2


def test_an_sdk_upgrade_reruns_only_compile(cli, sdk, tmp_path):
    def rebuilt(*overrides):
        places = f"hw.sdk_root={sdk.root}", f"cache.dir={tmp_path}"
        ran = cli("model=llama", "model.layers=1", *SMALL, *places, *overrides, "--json")
        assert ran.status == 0, ran.stderr
        return built(ran.json["builds"][0])

    sdk.install("1.17.2.0", "qaic-exec")
    assert "export lang" in rebuilt()
    sdk.install("1.22.2.0")
    assert rebuilt() == ["compile lang"]  # The stand-in writes the same binary, so the verdict stands.
    assert rebuilt("hw.device_ids=[3]") == []
    assert rebuilt(f"hw.sdk_root={tmp_path}", "hw.sdk_version=1.17.2.0") == []
    assert [call[0] for call in sdk.calls] == ["qaic-exec", "qaic-compile"]


@pytest.mark.parametrize(("behaviour", "words"), [("reject", "QAIC_ERROR"), ("no binary", "wrote no")])
def test_a_failed_compile_is_not_cached_and_keeps_its_log(cli, sdk, behaviour, words):
    sdk.install(version := f"1.22.{len(behaviour)}")
    arguments = ("model=llama", *SMALL, f"hw.sdk_root={sdk.root}", "until=compile", "--json")
    sdk.behave(behaviour)
    ran = cli(*arguments)
    assert ran.status == 1
    assert all(part in ran.stderr for part in (words, version, "-aic-hw-version=ai100"))
    assert "Reading ONNX Model" in Path(re.search(r"See (.*\.log)", ran.stderr)[1]).read_text()
    sdk.behave()
    assert built(cli(*arguments).json["builds"][0]) == ["compile lang"]


def test_a_model_too_large_for_the_card_is_refused_before_it_is_exported(cli, tmp_path):
    ran = cli("model=llama", "hw=ai100_standard", "hw.device_memory_gib=0.002", f"cache.dir={tmp_path}")
    assert (ran.status, list(tmp_path.rglob("*.onnx"))) == (2, [])
    enough = re.search(r"hw\.num_devices=\d+", ran.stderr)[0]
    assert cli("plan", "model=llama", "hw=ai100_standard", "hw.device_memory_gib=0.002", enough).status == 0


@pytest.mark.parametrize(("preset", "devices", "cores"), [("ai100_standard", 1, 14), ("ai100_ultra", 4, 16)])
def test_a_cards_preset_fills_that_card(build, preset, devices, cores):
    program = build("model=llama", f"hw={preset}", "until=compile").step("compile").path
    placement = json.loads((program / "devices.json").read_text())
    assert (placement["num_devices"], placement["num_cores"]) == (devices, cores)
