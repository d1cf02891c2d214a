"""A target with free shapes takes a photo of any size, whatever `image_sizes` lists."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

import pipeline
from stages.errors import InputError
from stages.lib.models.miniatures.tokenizer import SPECIAL_IDS
from tests.support.checkpoints import miniature
from tests.test_towers import chat_inputs, noise, processor_of


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("hw", ["cpu", "gpu"])
@pytest.mark.slow
def test_photos_of_sizes_that_are_not_listed_get_transformers_logits(
    request, build, tmp_path, model_type, hw
):
    if hw == "gpu":
        request.getfixturevalue("adapter")
    folder = miniature(model_type, tmp_path)
    built = build(f"model={folder}", f"hw={hw}", "precision=fp32", "ctx_len=256", "until=compile")
    processor, model = (
        processor_of(folder),
        AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32),
    )
    square = (processor.image_processor.patch_size * 2) ** 2
    scaled_down = {"size": {"shortest_edge": square, "longest_edge": 128 * square}}
    cases = [([(333, 97), (21, 45)], {}), ([(250, 410)], {}), ([(900, 1200), (64, 64)], scaled_down)]
    with pipeline.load_program(built.step("compile", "lang").path, threads=1) as program:
        for sizes, settings in cases:
            photos = [noise(size) for size in sizes]
            inputs = chat_inputs(processor, photos, "Which?", **settings)
            with torch.no_grad():
                expected = model(**inputs).logits[0, -1].log_softmax(-1)
            generated = program.generate("Which?", images=photos, max_new_tokens=1, logprobs=20)
            tokens, logprobs = zip(*generated.outputs[0].logprobs[0].top, strict=True)
            assert tokens[0] == expected.argmax()
            np.testing.assert_allclose(logprobs, expected[list(tokens)], atol=1e-4)
            assert ["ctx_len" in note for note in generated.notes] == [True] * bool(settings)


@pytest.mark.slow
def test_a_gpu_is_given_no_image_whose_scores_outgrow_a_binding(adapter, build, monkeypatch):
    from stages.lib.targets.gpu import session

    assert adapter.binding_bytes >= 2**27
    monkeypatch.setattr(session, "LARGEST_BUFFER", 4 * 200**2)  # It stands in for a small binding.
    built = build("model=qwen3_vl", "hw=gpu", "precision=fp32", "ctx_len=256", "until=compile")
    with pipeline.load_program(built.step("compile", "lang").path, threads=1) as program:
        (note,) = program.generate("Which?", images=[noise((250, 410))], max_new_tokens=1).notes
        assert "the most that this device takes, 160 x 288" in note
        with pytest.raises(InputError, match=r"104 image tokens .* but its images take runs of 45"):
            program.generate([[SPECIAL_IDS["image_pad"]] * 104], images=[noise((250, 410))], max_new_tokens=1)
