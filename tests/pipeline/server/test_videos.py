"""A video comes as a data URL, within the server's limits."""

import base64

import openai
import pytest

import pipeline
from pipeline.server.limits import Limits
from tests.pipeline.server.running import in_thread
from tests.pipeline.server.test_api import chat
from tests.stages.lib.targets.test_clips import SHAPES, TARGETS
from tests.support.clips import write_clip

QUESTION = {"type": "text", "text": "What happens?"}


def data_url(content):
    return f"data:video/mp4;base64,{base64.b64encode(content).decode()}"


@pytest.mark.slow
def test_a_video_is_answered_as_in_python_or_refused_with_its_reason(build, tmp_path):
    built = build("model=qwen3_5_moe", "hw=cpu", *SHAPES, *TARGETS["cpu"])
    clips = [write_clip(tmp_path / f"{seed}.mp4", seed=seed).read_bytes() for seed in (0, 1)]
    with (
        pipeline.load_program(built.step("compile", "lang").path, threads=1) as program,
        in_thread(program, limits=Limits(max_video_megapixels=1)) as server,
    ):

        def ask(*urls):
            content = [*({"type": "video_url", "video_url": {"url": url}} for url in urls), QUESTION]
            reply = chat(server, [{"role": "user", "content": content}], max_tokens=8, temperature=0)
            return reply.choices[0].message.content

        answers = [ask(data_url(clip)) for clip in clips]
        for clip, answer in zip(clips, answers, strict=True):
            alone = program.generate(QUESTION["text"], videos=[clip], max_new_tokens=8, reuse_prefix=False)
            assert answer == alone.outputs[0].text
        assert answers[0] != answers[1]

        refused = {
            "invalid_video_url": [(tmp_path / "0.mp4").as_uri()],
            "invalid_video": [data_url(clips[0][:-900])],
            "video_too_large": [data_url(write_clip(tmp_path / "long.mp4", 150).read_bytes())],
            "too_many_videos": [data_url(clips[0])] * 3,
        }
        for code, urls in refused.items():
            with pytest.raises(openai.BadRequestError) as raised:
                ask(*urls)
            assert raised.value.code == code
