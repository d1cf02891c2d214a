"""What real clients put in their requests is applied, refused by name, or ignored."""

import logging
import threading
from contextlib import ExitStack
from uuid import uuid4

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming as MessagesFields
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionFields
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as ResponseFields

from pipeline.server import pacing
from pipeline.server.anthropic.body import MessagesBody
from pipeline.server.openai.chat_body import ChatBody
from pipeline.server.openai.completions import CompletionBody
from pipeline.server.openai.responses_body import ResponseBody
from tests.pipeline.server.running import PATIENCE_S, in_thread
from tests.pipeline.server.test_refusals import png

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "Hi"}
HELLO = {"messages": [USER], "max_tokens": 3, "temperature": 0}


def answer(server, path=CHAT, **fields):
    status, document = server.fetch(path, (HELLO if path == CHAT else {}) | fields)
    assert status == 200, document
    return document


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (ChatFields, ChatBody),
        (CompletionFields, CompletionBody),
        (ResponseFields, ResponseBody),
        (MessagesFields, MessagesBody),
    ],
)
def test_no_field_of_the_clients_packages_is_unknown(theirs, ours):
    """One that is would be ignored, although it might stand for the rest of a conversation."""
    known = {field.alias or name for name, field in ours.model_fields.items()} | {
        *ours.IGNORED,
        *ours.REFUSED,
    }
    assert theirs.__annotations__.keys() - known <= {
        "betas",
        "user_profile_id",
        "workspace_id",
    }  # These are headers.


@pytest.mark.parametrize("most", [256, 4096, -1])
def test_max_tokens_is_a_ceiling_and_the_answer_may_fill_the_context(server, most):
    long = {"messages": [{"role": "user", "content": "1" * 220}], "ignore_eos": True}
    chat = answer(server, **long, max_tokens=most)
    assert (chat["usage"]["total_tokens"], chat["choices"][0]["finish_reason"]) == (256, "length")
    several = answer(server, COMPLETIONS, prompt=[[5] * 250, [5] * 240], max_tokens=most, ignore_eos=True)
    assert several["usage"]["completion_tokens"] == 6 + 16
    message = answer(server, "/v1/messages", **long, max_tokens=most)
    response = answer(
        server, "/v1/responses", input=long["messages"], ignore_eos=True, max_output_tokens=most
    )
    assert (message["stop_reason"], response["usage"]["total_tokens"]) == ("max_tokens", 256)


def test_an_effort_turns_thinking_on_where_the_template_has_only_a_switch(
    server, program, script, monkeypatch
):
    def with_template(old, new):
        monkeypatch.setattr(program.codec, "template_source", lambda conversation: source.replace(old, new))

    prompts, source = script("Fine."), program.codec.facts.templates["default"]
    with_template("enable_thinking is false", "not enable_thinking")  # It is off unless it is asked for.
    for effort in (None, "none", "low"):
        answer(server, reasoning_effort=effort)
    assert [prompt.endswith("</think>") for prompt in prompts] == [True, True, False]
    with_template("{% if enable_thinking is false %}", "<think>{% if false %}")
    status, refusal = server.fetch(CHAT, HELLO | {"reasoning_effort": "none"})
    assert (status, "always reasons" in refusal["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    "fields",
    [
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Hi", "id": "1", "cache_control": {}}]}
            ]
        },
        {
            "messages": [USER | {"cache_control": {"type": "ephemeral"}}],
            "cache_control": {"type": "ephemeral"},
        },
        {"verbosity": "low", "stop": "", "keep_alive": "5m", "cache_prompt": True},
        {"typical_p": 1, "mirostat": 0, "grammar": "", "functions": [], "add_generation_prompt": True},
    ],
    ids=lambda fields: ",".join(fields),
)
def test_fields_that_change_nothing_here_give_the_same_answer_and_no_warning(server, caplog, fields):
    assert answer(server, **fields)["choices"] == answer(server)["choices"]
    assert "unknown field" not in caplog.text


def test_reasoning_a_refusal_and_an_empty_result_reach_the_prompt(server, script):
    prompts = script("Fine.")
    said = {"role": "assistant", "content": None, "reasoning": "Hm.", "refusal": "No."}
    answer(server, messages=[USER, said, {"role": "tool", "tool_call_id": "c", "content": None}, USER])
    assert "<think>Hm.</think>No.<|im_end|>\n<|im_start|>tool\n<|im_end|>" in prompts[0]


def test_the_template_gets_its_fields(server, program, script, monkeypatch):
    source = "{{ messages[0].content }} {{ verbosity }} {{ documents[0].text }} {{ add_generation_prompt }}"
    monkeypatch.setattr(program.codec, "template_source", lambda conversation: source)
    prompts = script("Fine.")
    answer(server, verbosity="low", documents=[{"text": "Atlas"}], add_generation_prompt=False)
    assert prompts == ["Hi low Atlas False"]


def test_an_image_of_low_detail_is_scaled_down(server, program, monkeypatch):
    shown, encode = [], program.encode
    monkeypatch.setattr(program, "encode", lambda asked: shown.extend(asked.images) or encode("Hi"))
    for detail in ("low", "high"):
        part = {"type": "image_url", "image_url": {"url": png(900), "detail": detail}}
        answer(server, messages=[{"role": "user", "content": [part]}])
    assert shown[0].size == (512, 512) and isinstance(shown[1], bytes)


def test_min_tokens_holds_back_the_model_s_stop_token_and_the_request_s_own(server, program):
    def tokens(favoured, **fields):
        return answer(server, max_tokens=9, logit_bias={favoured: 100}, **fields)["usage"][
            "completion_tokens"
        ]

    end = program.stop_token_ids[0]
    assert [tokens(end), tokens(end, min_tokens=4)] == [1, 5]
    assert [tokens(70), tokens(70, stop_token_ids=[70]), tokens(70, stop_token_ids=[70], min_tokens=4)] == [
        9,
        1,
        5,
    ]


def test_a_field_that_nobody_defined_is_ignored_and_logged_once(server, caplog):
    outer, inner = (f"field_{uuid4().hex}" for _ in "12")
    fields = {outer: "my secret", "messages": [USER | {inner: 1}], "a secret\nline": 1}
    with caplog.at_level(logging.WARNING):
        assert (
            answer(server, **fields)["choices"]
            == answer(server, **fields)["choices"]
            == answer(server)["choices"]
        )
    assert (caplog.text.count(outer), caplog.text.count(inner), "secret" in caplog.text) == (1, 1, False)


def test_each_event_leaves_before_the_next_token_where_a_core_is_idle(program, steer, monkeypatch):
    monkeypatch.setattr(pacing, "usable_cores", lambda: 1000)
    monkeypatch.setattr(pacing, "WRITES_PER_S", 1e-9)
    monkeypatch.setattr(pacing, "LONGEST_TICK_S", 1e9)
    read = threading.Semaphore(1)

    def wait_for_the_client(step, logits):
        assert read.acquire(timeout=PATIENCE_S / 10)
        logits[60 + step] = 1e4  # No token is repeated, so none is guessed ahead.

    steer(program, wait_for_the_client)
    body = {
        "prompt": "a",
        "max_tokens": 20,
        "ignore_eos": True,
        "logprobs": 0,
        "stream": True,
    }
    with in_thread(program) as server, server.send(COMPLETIONS, body).getresponse() as response:
        events = [read.release() or line for line in response if line.strip()]
    assert (len(events), events[-1]) == (21, b"data: [DONE]\n")


@pytest.mark.parametrize(
    ("streams", "step_s", "writes"), [(1, 0.01, 100), (8, 0.01, 25), (8, 0.05, 20), (100, 0.01, 20)]
)
def test_where_no_core_is_idle_only_many_fast_streams_are_held_back(monkeypatch, streams, step_s, writes):
    now = written = 1000.001
    monkeypatch.setattr(pacing, "usable_cores", lambda: 1)
    monkeypatch.setattr(pacing, "monotonic", lambda: now)
    monkeypatch.setattr(pacing, "process_time", lambda: now)
    pace, times = pacing.Pace(), []
    with ExitStack() as stack:
        for _ in range(streams):
            stack.enter_context(pace.streaming())
        for _ in range(round(2 / step_s)):
            if pace.is_due(written, now := now + step_s):
                times.append(written := now)
    assert sum(time > 1001.002 for time in times) == writes
