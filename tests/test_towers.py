"""Whole builds of vision-language models answer as transformers' own processor and model do."""

import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import pipeline
from stages.errors import UnsupportedError
from stages.lib.models.families import FAMILIES
from stages.lib.models.miniatures import write_checkpoint
from tests.support.checkpoints import edit_json, load, miniature, read_config, remove_weights
from tests.support.model_table import SHAPES

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WIDE, TALL = (84, 196), (140, 56)
"""Neither is a whole number of Qwen2.5-VL's windows, and a processor cuts each into several tiles."""
PROCESSORS = {
    "qwen2_vl": "Qwen2VLProcessor",
    "qwen2_5_vl": "Qwen2_5_VLProcessor",
    "qwen3_vl": "Qwen3VLProcessor",
    "internvl": "InternVLProcessor",
    "smolvlm": "Idefics3Processor",
}
"""These types' own processors demand torchvision or num2words, for video alone."""


def processor_of(folder):
    if (name := PROCESSORS.get(read_config(folder)["model_type"])) is None:
        return AutoProcessor.from_pretrained(folder)
    kind = getattr(transformers, name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "check_argument_for_proper_class", lambda *_: None)
        return kind(
            AutoImageProcessor.from_pretrained(folder), tokenizer, **kind.get_processor_dict(folder)[0]
        )


def chat_inputs(processor, images, question, **settings):
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
    return processor.apply_chat_template(
        [{"role": "user", "content": content}],
        chat_template=processor.chat_template or processor.tokenizer.chat_template,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=settings,
    )


def answer(source, processor, images, question, count, **settings):
    """Return the prompt's tokens, and transformers' greedy answer."""
    inputs = chat_inputs(processor, images, question, **settings)
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    ids = inputs["input_ids"][0].tolist()
    return ids, model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()


def noise(size):
    return Image.fromarray(np.random.default_rng(size).integers(0, 256, (*size, 3), np.uint8))


def start_with_bos(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder, bos_token="<|endoftext|>", add_bos_token=True)
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id
    tokenizer.save_pretrained(folder)


def with_tower(model_type, parent, /, **fields):
    """A miniature whose tower's config has these fields."""
    config = read_config(folder := miniature(model_type, parent))
    remove_weights(folder)
    write_checkpoint(config | {"vision_config": config["vision_config"] | fields}, folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "hw", "until"),
    [
        ("qwen2_vl", "cpu", "compile"),
        ("qwen2_5_vl", "ai100", "compile"),
        ("idefics3", "ai100", "validate"),
        ("smolvlm", "cpu", "compile"),
        ("internvl", "cpu", "compile"),
        ("llava", "cpu", "validate"),
        ("vipllava", "ai100", "compile"),
    ],
)
@pytest.mark.slow
def test_two_photos_get_transformers_answer(build, tmp_path, model_type, hw, until):
    folder, photos = miniature(model_type, tmp_path), [noise(WIDE), noise(TALL)]
    if (
        model_type == "llava"
    ):  # As in the published ones, the tokenizer adds a BOS token and the template none.
        start_with_bos(folder)
    ids, expected = answer(folder, processor_of(folder), photos, "Which?", 6)
    sizes = f"image_sizes={[list(WIDE), list(TALL)]}"
    built = build(f"model={folder}", f"hw={hw}", sizes, *SHAPES, f"until={until}")
    photos[1].save(encoded := io.BytesIO(), "PNG")

    with pipeline.load_program(built.step("compile", "lang").path, threads=1) as program:
        generated = program.generate(
            ["Which?", ids], images=[photos[0], encoded.getvalue()], max_new_tokens=6
        )
    assert [output.token_ids for output in generated.outputs] == [expected] * 2
    assert until == "compile" or "an image that spans chunks" in built.validation["covered"]


@pytest.mark.slow
def test_smolvlm_describes_a_drawing_as_transformers_does(cli, tmp_path):
    drawing = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(drawing).ellipse((80, 80, 320, 320), "red")
    drawing.save(tmp_path / "drawing.png")
    question, processor = "What shape is this?", AutoProcessor.from_pretrained(SMOLVLM)
    _, expected = answer(SMOLVLM, processor, [drawing], question, 10, do_image_splitting=False)

    settings = ("model=smolvlm_256m", "model.split_images=false", "ctx_len=128", "until=compile")
    arguments = ("--image", tmp_path / "drawing.png", "--prompt", question, "--max-new-tokens", 10, "--json")
    (output,) = cli("generate", *settings, *arguments).json["outputs"]
    assert output["token_ids"] == expected
    assert "circle" in output["text"].lower()


@pytest.mark.parametrize("hw", ["cpu", "ai100"])
@pytest.mark.exhaustive
def test_smolvlm_validates(build, hw):
    report = build("model=smolvlm_256m", f"hw={hw}", "ctx_len=512").validation
    print(report["summary"])
    assert {"an image of every compiled size", "decode steps"} <= set(report["covered"])


@pytest.mark.parametrize(
    ("file", "fields", "reason"),
    [
        ("processor_config.json", {"num_additional_image_tokens": 0}, "35 image tokens, but its tower 36"),
        ("processor_config.json", {"patch_size": None}, "image processor fails"),
        ("preprocessor_config.json", {"do_center_crop": False}, "nor tiles of one size"),
        ("preprocessor_config.json", {"crop_size": 70}, "does not take the processor's tile"),
    ],
)
def test_a_processor_that_does_not_fit_the_tower_leaves_a_text_model(tmp_path, file, fields, reason):
    edit_json((folder := miniature("llava", tmp_path)) / file, **fields)
    loaded = load(folder, tmp_path)
    assert loaded.facts.vision is None
    assert "Built for text only" in loaded.notes and reason in loaded.notes


def test_an_unknown_tower_is_named_and_tried_only_on_demand(tmp_path):
    folder = with_tower("llava", tmp_path, model_type="dinov2")
    assert "the vision tower of llava (dinov2) is not known to validate" in load(folder, tmp_path).notes
    assert load(folder, tmp_path, vision=True).facts.vision.tile.tokens == 36


def test_unknown_ways_of_attending_to_later_tokens_are_refused_by_name(tmp_path, monkeypatch):
    folder = miniature("gemma3", tmp_path)
    monkeypatch.delitem(FAMILIES, "gemma3")
    with pytest.raises(UnsupportedError, match=r"gemma3 .* attend to later ones"):
        load(folder, tmp_path, vision=True)
