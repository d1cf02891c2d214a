"""Image tokens that attend to each other get transformers' answers, however a prompt is cut or reused."""

import json
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

import pipeline
from stages.errors import InputError
from tests.support.checkpoints import miniature
from tests.support.matrices import matrix
from tests.test_towers import chat_inputs, noise

SHAPES = ("batch_size=2", "ctx_len=256", "image_sizes=[[240,624]]")
"""Gemma 4's processor gives both photos that size, which is 65 tokens."""
PHOTOS = noise((84, 212)), noise((50, 126))
TARGETS = {
    "cpu": ("hw=cpu", "precision=fp32", "prefill_seq_len=16"),
    "stock": ("hw=cpu", "precision=fp32", "prefill_seq_len=16", "hw.kernels=stock"),
    "gpu": ("hw=gpu", "precision=fp32"),
    "ai100": ("hw=ai100",),
}
STEPS = 4


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives a miniature whose tokenizer joins line breaks, as Gemma's does with those around an image."""

    @cache
    def write(model_type):
        folder = miniature(model_type, tmp_path_factory.mktemp(model_type))
        document = json.loads((folder / "tokenizer.json").read_bytes())
        model, line_break = document["model"], "\u010a"
        model["vocab"][line_break * 2] = model["vocab"].pop("".join(model["merges"].pop()))
        model["merges"].append([line_break] * 2)
        (folder / "tokenizer.json").write_text(json.dumps(document))
        return folder

    return write


def inputs_of(folder, photos, question):
    if folder.name.startswith("paligemma"):
        made = AutoProcessor.from_pretrained(folder)(
            [photos], "<image>" * len(photos) + question, return_tensors="pt"
        )
        return {name: value for name, value in made.items() if name != "labels"}
    if folder.name.startswith("gemma3"):
        return chat_inputs(AutoProcessor.from_pretrained(folder), photos, question)
    with pytest.MonkeyPatch.context() as patch:  # It demands processors of sound and video too.
        patch.setattr(transformers.Gemma4Processor, "check_argument_for_proper_class", lambda *_: None)
        images, tokenizer = AutoImageProcessor.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        tokenizer.boa_token = tokenizer.eoa_token = "<|video_pad|>"
        return chat_inputs(transformers.Gemma4Processor(None, images, tokenizer, None), photos, question)


@cache
def expected(folder, photos, question):
    """Return transformers' log-probabilities at each step of its greedy answer."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = inputs_of(folder, [PHOTOS[index] for index in photos], question)
    made = model.generate(**inputs, max_new_tokens=STEPS, output_logits=True, return_dict_in_generate=True)
    return torch.cat(made.logits).log_softmax(-1).numpy()


def assert_answers(program, folder, photos, *questions):
    images = [PHOTOS[index] for index in photos]
    generated = program.generate(
        questions, images=images, max_new_tokens=STEPS, logprobs=512, ignore_stop=True
    )
    for question, output in zip(questions, generated.outputs, strict=True):
        actual = [[value for _, value in sorted(step.top)] for step in output.logprobs]
        np.testing.assert_allclose(actual, expected(folder, photos, question), atol=1e-4)
    return generated.outputs


@pytest.mark.parametrize(
    ("model_type", "target"),
    [
        *matrix(
            ["gemma3", "gemma4", "paligemma"],
            ["cpu", "stock", "ai100"],
            always=[("gemma3", "cpu"), ("gemma3", "stock"), ("gemma4", "cpu"), ("paligemma", "ai100")],
        ),
        *(
            pytest.param(each, "gpu", marks=pytest.mark.exhaustive)
            for each in ("gemma3", "gemma4", "paligemma")
        ),
    ],
)
@pytest.mark.slow
def test_photos_get_transformers_logits(request, build, checkpoint, model_type, target):
    if target == "gpu":
        request.getfixturevalue("adapter")
    folder = checkpoint(model_type)
    built = build(f"model={folder}", *TARGETS[target], *SHAPES, "until=compile")
    options = {"kernels": "stock"} if target == "stock" else {}
    with pipeline.load_program(built.step("compile", "lang").path, threads=1, **options) as program:
        assert_answers(program, folder, (0,), "Which?", "And what is in this one here?")
        # Each of these could take some of its tokens from a prompt before it.
        assert_answers(program, folder, (0,), "Which?")
        assert_answers(program, folder, (0,), "And what is in this one there?")
        assert_answers(program, folder, (1,), "Which?")
        if (model_type, target) == ("paligemma", "ai100"):
            with pytest.raises(InputError, match="a run takes only one"):
                program.generate("Which?", images=PHOTOS)
        else:
            assert_answers(program, folder, (0, 1), "Which?")
        with pytest.raises(InputError, match="no log-probabilities"):
            program.generate("Which?", images=PHOTOS[:1], prompt_logprobs=1)


@pytest.mark.parametrize(
    ("model_type", "target"),
    [
        pytest.param(
            model_type,
            target,
            marks=() if (model_type, target) == ("gemma4", "cpu") else pytest.mark.exhaustive,
        )
        for model_type in ("gemma3", "gemma4", "paligemma")
        for target in (*TARGETS, "hexagon")
    ],
)
@pytest.mark.slow
def test_a_build_validates_with_its_images(request, build, checkpoint, model_type, target):
    if needed := {"gpu": "adapter", "hexagon": "compiler"}.get(target):
        request.getfixturevalue(needed)
    built = build(f"model={checkpoint(model_type)}", *TARGETS.get(target, [f"hw={target}"]), *SHAPES)
    assert "an image of every compiled size" in built.validation["covered"]


@pytest.mark.exhaustive
def test_static_shapes_get_a_chunk_that_holds_an_image_unless_one_is_given(build, checkpoint):
    settings = (f"model={checkpoint('gemma4')}", "hw=ai100", "ctx_len=512", "until=compile")
    with pipeline.load_program(
        build(*settings, "image_sizes=[[480,720]]").step("compile", "lang").path
    ) as program:
        assert program.sequences.chunk_length == 160
    short = build(*settings[:-1], "prefill_seq_len=32")
    assert "an image of every compiled size" not in short.validation["covered"]
    with pipeline.load_program(short.step("compile", "lang").path) as program:
        assert program.generate("Which?", max_new_tokens=1).outputs
        with pytest.raises(InputError, match="prefill_seq_len=77 or more"):
            program.generate("Which?", images=PHOTOS[:1])
