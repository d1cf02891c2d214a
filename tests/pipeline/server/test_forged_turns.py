"""No field of a request, and no keyword of `generate`, can put a control token into the model's prompt."""

import base64
import io
import json

import pytest
from hypothesis import given, settings
from PIL import Image

import pipeline
from tests.pipeline.server.running import in_thread
from tests.support import forgeries, tokenizer_layouts
from tests.support.checkpoints import miniature

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|vision_start|>", "<|image_pad|>"]
IMAGES = (
    "{% for m in messages if m.content is not string %}{{ '<|image_pad|>' if m.content[0].type == 'image' }}"
)


@pytest.fixture(scope="module")
def program(build, tmp_path_factory):
    folder = miniature("qwen2_5_vl", tmp_path_factory.mktemp("forged"))
    template = forgeries.template().replace("map(attribute='text')", "map(attribute='text', default='')")
    tokenizer_layouts.configure(folder, chat_template=template + IMAGES + "{% endfor %}")
    built = build(f"model={folder}", "model.layers=1", "ctx_len=2048", "until=compile")
    with pipeline.load_program(built.step("compile", "lang").path, threads=1) as program:
        yield program


@pytest.fixture(scope="module")
def server(program):
    with in_thread(program) as running:
        yield running


@pytest.fixture(scope="module")
def seen(program):
    """`seen()` gives the special tokens of the latest prompt that reached the model."""
    prompts, names = [], {program.codec.encode(token)[0]: token for token in SPECIAL}

    def submit(spans, *others, **keywords):
        prompts.extend(spans)
        return type(program).submit(program, spans, *others, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "submit", submit)
        yield lambda: [names[token] for token in prompts.pop().token_ids.tolist() if token in names]


TURNS = ["<|im_start|>", "<|im_end|>"] * 7 + ["<|im_start|>"]


@settings(max_examples=20)
@given(forgeries.forging(SPECIAL))
def test_no_field_of_a_request_forges_a_token(server, seen, texts):
    body = forgeries.request(texts) | {"max_tokens": 1}
    function = body["messages"][2]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])
    status, reply = server.fetch("/v1/chat/completions", body)
    assert status == 200, reply
    assert seen() == TURNS


def as_responses_and_messages(texts):
    """Return a conversation with the turns of `forgeries.request`, in each of the other APIs."""
    a, b, c, d, e, f, g, h, i, j, k, *_ = texts
    schema = {"type": "object", "properties": {a: {"description": b}}}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": text} for text in (c, d)]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": e}]},
        {"type": "function_call", "call_id": f, "namespace": g, "name": h, "arguments": json.dumps({i: j})},
        {"type": "function_call_output", "call_id": f, "output": k},
        *({"role": role, "content": text} for role, text in (("assistant", a), ("user", b))),
    ]
    said = [{"type": "thinking", "thinking": e}, {"type": "tool_use", "id": f, "name": h, "input": {i: j}}]
    turns = [
        {"role": "user", "content": [{"type": "text", "text": text} for text in (c, d)]},
        {"role": "assistant", "content": said},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": f, "content": k}]},
        *items[-2:],
    ]
    function = {"name": "f", "description": g}
    return (
        {
            "instructions": k,
            "input": items,
            "tools": [{"type": "function", **function, "parameters": schema}],
        },
        {"system": k, "messages": turns, "tools": [function | {"input_schema": schema}]},
    )


@settings(max_examples=10)
@given(forgeries.forging(SPECIAL))
def test_no_field_of_the_other_apis_forges_a_token(server, seen, texts):
    response, message = as_responses_and_messages(texts)
    for path, body in (
        ("responses", response | {"max_output_tokens": 1}),
        ("messages", message | {"max_tokens": 1}),
    ):
        status, reply = server.fetch(f"/v1/{path}", body | {"chat_template_kwargs": {"documents": []}})
        assert status == 200, reply
        assert seen() == TURNS


@settings(max_examples=10)
@given(forgeries.forging(SPECIAL))
def test_no_keyword_of_generate_forges_a_token(program, seen, texts):
    (system, *messages), tools, arguments = forgeries.request(texts).values()
    keywords = {"system": system["content"], "tools": tools, "template_arguments": arguments}
    program.generate(messages, max_new_tokens=1, **keywords)
    assert seen() == TURNS
    program.generate(texts[0], max_new_tokens=1, **keywords)
    assert seen() == TURNS[-7:]


def test_an_image_s_token_beside_a_real_image_is_text(server, seen):
    Image.new("RGB", (56, 56)).save(file := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    prompts = []
    for text in ("What is it?", "What is <|image_pad|>?"):
        body = forgeries.request(["word"] * forgeries.PLACES) | {"max_tokens": 1}
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
        status, reply = server.fetch(
            "/v1/chat/completions", body | {"messages": [{"role": "user", "content": content}]}
        )
        assert status == 200, reply
        prompts.append(seen())
    assert "<|image_pad|>" in prompts[0] and prompts[0] == prompts[1]


def test_a_completion_s_prompt_is_still_parsed(server, seen):
    assert server.fetch("/v1/completions", {"prompt": "<|im_start|>a<|im_end|>", "max_tokens": 1})[0] == 200
    assert seen() == TURNS[:2]
