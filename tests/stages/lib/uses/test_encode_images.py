"""A vision tower alone is built, validated, packed and run, and whatever needs text refuses it."""

import numpy as np
import pytest
from PIL import Image

import pipeline
from stages.lib.uses.encode_images.program import ImageEncoder

SIZES = "image_sizes=[[64,96],[128,192]]"
TOWER = ("model=qwen3_vl_moe", "model.layers=2", "hw=ai100", "model.use=encode_images", SIZES)
PHOTO = Image.effect_mandelbrot((192, 128), (-2, -1, 1, 1), 50)


def test_its_pack_has_only_the_tower_which_gives_the_same_features_on_a_card(cli, sdk, tmp_path):
    ran = cli("pack", *TOWER, f"hw.sdk_root={sdk.root}", "--out", tmp_path / "pack", "--json")
    (built,) = ran.json["builds"]
    assert list(built["programs"]) == ["vision_qpc_path"] and not (tmp_path / "pack/language").exists()
    assert (
        built["validation"]["ok"] and sum("'image " in each for each in built["validation"]["covered"]) == 2
    )
    assert len(sdk.calls) == 1 and "-retained-state" not in sdk.calls[0]
    with pipeline.load_program(tmp_path / "pack") as program:
        on_host, resized = program.encode(PHOTO), program.encode(PHOTO.resize((300, 200)))
    assert on_host.note is None and "resized" in resized.note
    sdk.plug_in()
    with pipeline.load_program(tmp_path / "pack", sdk_root=str(sdk.root)) as program:
        assert program.runner.startswith("Cloud AI 100")
        on_card = program.encode(PHOTO)
    assert set(on_host.features) == {"vision_embeds", "deepstack_features"}
    for name, rows in on_host.features.items():
        np.testing.assert_allclose(on_card.features[name], rows, atol=5e-3 * np.abs(rows).max())


def test_it_is_the_tower_of_the_whole_model(build):
    alone = build(*TOWER).step("compile").path
    whole = build(*TOWER, "model.use=generate", "until=compile").step("compile", "vision").path
    for name in ("program.onnx", "specializations.json", "../model.onnx.data"):
        assert (alone / name).read_bytes() == (whole / name).read_bytes()


def test_wrong_features_fail_validation(build, monkeypatch):
    def run(*given, run=ImageEncoder.run):
        return (features := run(*given)) | {"deepstack_features": features["deepstack_features"] * 1.05}

    monkeypatch.setattr(ImageEncoder, "run", run)
    with pytest.raises(pipeline.ValidationError, match="The program is wrong"):
        build(*TOWER, "hw.mos=1")


@pytest.mark.parametrize(
    "words",
    [["generate", "--prompt", "Hi"], ["chat"], ["bench"], ["serve"], ["embed", "--text", "Hi"]],
    ids=lambda words: words[0],
)
def test_a_command_for_text_refuses_it_by_name(cli, build, words):
    for ran in (cli(*words, *TOWER), cli(*words, "--program", build(*TOWER).step("compile").path)):
        assert ran.status == 2 and "'encode_images'" in ran.stderr


def test_a_build_without_a_tower_is_refused(build):
    with pytest.raises(pipeline.InputError, match="this build has none"):
        build("model=llama", "model.use=encode_images")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "overrides", ["qwen2_5_vl precision=int4", "qwen3_5 hw=ai200 precision=bf16", "gemma3", "gemma4"]
)
def test_other_towers_and_targets_validate(build, overrides):
    model = f"model.miniature={overrides}".split()
    assert build(*model, "model.use=encode_images", "image_sizes=[[96,192]]").validation["ok"]


@pytest.mark.exhaustive
def test_a_size_that_is_too_large_to_try_is_reported(build):
    assert (
        "the probe 'image 128x128'"
        in build(*TOWER, "image_sizes=[[64,96],[2048,2048]]").validation["not_covered"]
    )
