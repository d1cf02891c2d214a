"""A clip gets transformers' logits on every target."""

from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

import pipeline
from tests.support.checkpoints import miniature
from tests.support.clips import processed, write_clip
from tests.support.hexagon import FP16_TOLERANCE
from tests.support.matrices import matrix
from tests.test_towers import noise

SHAPES = ("prefill_seq_len=16", "ctx_len=256", "image_sizes=[[64,96]]", "until=compile")
TARGETS = {"cpu": ["precision=fp32"], "ai100": [], "gpu": ["precision=fp32"], "hexagon": ["precision=fp16"]}


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    """Five of the clip's frames are sampled, so the last is repeated. Each is resized to 64 x 96."""
    clip = write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", 25, (70, 100), 10)
    photo = {"type": "image", "image": noise((64, 96))}
    return [
        {"type": "text", "text": "Is "},
        {"type": "video", "video": clip},
        photo,
        {"type": "text", "text": "in?"},
    ]


@pytest.fixture(scope="module")
def expected(content, tmp_path_factory):
    """Gives transformers' greedy answer, and its log-probabilities at each step."""

    @cache
    def answer(model_type):
        folder = miniature(model_type, tmp_path_factory.mktemp(model_type))
        inputs = processed(folder, content)
        assert inputs["video_grid_thw"].tolist() == [[3, 4, 6]]
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        made = model.generate(**inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        return made.sequences[0, -4:].tolist(), torch.cat(made.logits).log_softmax(-1)

    return answer


@pytest.mark.parametrize(
    ("model_type", "hw"),
    matrix(
        ["qwen3_vl_moe", "qwen3_5_moe"],
        ["cpu", "ai100"],
        always=[("qwen3_vl_moe", "ai100"), ("qwen3_5_moe", "cpu")],
    )
    + [
        pytest.param(*cell, marks=pytest.mark.exhaustive)
        # In Hexagon's fp16, a near-tie can change an expert, and Qwen3.5's miniature drifts even on text.
        for cell in [("qwen3_vl_moe", "gpu"), ("qwen3_5_moe", "gpu"), ("qwen3_vl", "hexagon")]
    ],
)
@pytest.mark.slow
def test_a_clip_beside_a_photo_gets_transformers_logits(request, build, content, expected, model_type, hw):
    if needed := {"gpu": "adapter", "hexagon": "compiler"}.get(hw):
        request.getfixturevalue(needed)
    tokens, logprobs = expected(model_type)
    built = build(f"model={model_type}", f"hw={hw}", *SHAPES, *TARGETS[hw])
    with pipeline.load_program(built.step("compile", "lang").path, threads=1) as program:
        generated = program.generate([{"role": "user", "content": content}], max_new_tokens=4, logprobs=512)
    (output,) = generated.outputs
    actual = [[value for _, value in sorted(step.top)] for step in output.logprobs]
    tolerance = FP16_TOLERANCE * float(logprobs.abs().max()) if hw == "hexagon" else 1e-4
    np.testing.assert_allclose(actual, logprobs, atol=tolerance)
    assert output.token_ids == tokens and output.prompt_tokens > 4 * 16 and not generated.notes


@pytest.mark.slow
def test_a_prefix_is_reused_for_the_same_clip_and_for_no_other(build, cli, tmp_path):
    settings = ("model=qwen3_5_moe", "hw=cpu", *SHAPES, *TARGETS["cpu"])
    path = tmp_path / "clip.mp4"
    with pipeline.load_program(build(*settings).step("compile", "lang").path, threads=1) as program:

        def answer(seed, **more):
            videos = [write_clip(path, seed=seed)]
            return program.generate("Why?", videos=videos, max_new_tokens=3, logprobs=3, **more).outputs[0]

        first, again, other, alone = answer(0), answer(0), answer(1), answer(1, reuse_prefix=False)
    assert again == first != other == alone
    assert again.cached_tokens > first.prompt_tokens - 16 and other.cached_tokens < 24

    arguments = ("generate", *settings, "--prompt", "Why?", "--max-new-tokens", 3, "--video", path)
    assert cli(*arguments, "--json").json["outputs"][0]["token_ids"] == other.token_ids
    path.write_bytes(path.read_bytes()[:-900])
    assert (ran := cli(*arguments)).status == 2 and f"The video {path} is damaged" in ran.stderr
