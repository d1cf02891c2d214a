"""Anthropic's /v1/messages, through the `anthropic` package."""

import json
from itertools import groupby

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.pipeline.server.qwen import LONG_CALL, TOOLS, tool
from tests.pipeline.server.running import anthropic_client

MESSAGES = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": tool()["function"]["parameters"]}
ASKED = {"model": "tiny", "max_tokens": 200, "messages": [{"role": "user", "content": "Rain?"}]}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(scope="module")
def client(served):
    return anthropic_client(served("json")[1]).messages


def streamed(client, **fields):
    with client.stream(**fields) as stream:
        return stream.get_final_message()


def whole(client, **fields):
    return client.create(**fields)


def test_blocks_give_the_prompt_of_the_same_chat_and_count_tokens_counts_it(server, client, script):
    prompts = script("Fine.")
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "Wait.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": "Down", "is_error": True}
    turns = [
        *ASKED["messages"],
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
    ]
    call = {"id": "c", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "system", "content": "Help."},
        *ASKED["messages"],
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Error:\nDown"},
        {"role": "user", "content": "So?"},
    ]
    tools = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    asked = {"model": "tiny", "system": "Help.", "messages": turns, "tools": tools}
    usage = client.create(**asked, max_tokens=9).usage
    same = {"messages": messages, "tools": TOOLS[:1], "reasoning_effort": "none"}
    tokens = server.fetch("/v1/chat/completions", same)[1]["usage"]["prompt_tokens"]
    assert prompts[0] == prompts[1] and '<think>Hm.</think>Wait.<tool_call>{"name"' in prompts[0]
    assert (
        client.count_tokens(**asked).input_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
        == tokens
    )


def test_a_stream_has_the_package_s_events_and_adds_up_to_the_whole_message(server, client, script):
    script(f"<think>\nHm.\n</think>\n\nOne moment.\n{LONG_CALL}")
    asked = ASKED | {"tools": [WEATHER], "thinking": THINKING}
    types = TypeAdapter(RawMessageStreamEvent)
    events = [types.validate_python(each, strict=True) for each in server.named_events(MESSAGES, asked)]
    kinds = (event.delta.type if event.type == "content_block_delta" else event.type for event in events)
    assert [kind.removeprefix("content_block_") for kind, _ in groupby(kinds)] == [
        "message_start",
        *("start", "thinking_delta", "signature_delta", "stop"),
        *("start", "text_delta", "stop"),
        *("start", "input_json_delta", "stop"),
        *("message_delta", "message_stop"),
    ]
    for message in (
        Message.model_validate(server.fetch(MESSAGES, asked)[1], strict=True),
        streamed(client, **asked),
    ):
        thought, text, call = message.content
        assert (thought.thinking, text.text, call.name, call.input["days"]) == (
            "Hm.",
            "One moment.",
            "weather",
            2,
        )
        assert (message.stop_reason, message.usage.output_tokens) == (
            "tool_use",
            events[-2].usage.output_tokens,
        )


@pytest.mark.parametrize("ask", [whole, streamed])
@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, ("1, 2, 3", "end_turn", None)),
        ({"max_tokens": 1}, ("1", "max_tokens", None)),
        ({"stop_sequences": ["9", ", 3"]}, ("1, 2", "stop_sequence", ", 3")),
    ],
)
def test_a_message_says_why_it_stopped(client, script, ask, fields, ending):
    script("1, 2, 3")
    message = ask(client, **ASKED | fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_a_model_reasons_only_if_asked_and_continues_its_own_last_message(client, script):
    prompts = script("Fine.")
    client.create(**ASKED)
    client.create(**ASKED, thinking=THINKING)
    client.create(**ASKED | {"messages": [*ASKED["messages"], {"role": "assistant", "content": "It is"}]})
    assert [prompt.rpartition("assistant")[2].strip() for prompt in prompts] == [
        "<think></think>",
        "",
        "It is",
    ]


def test_claude_code_s_billing_line_does_not_spoil_the_prefix(client):
    def usage(number):
        lines = f"x-anthropic-billing-header: cc_version=2; cch={number};", "You write code, with great care."
        system = [{"type": "text", "text": text} for text in lines]
        return client.create(**ASKED | {"max_tokens": 1}, system=system).usage

    usage(1)
    assert usage(2).input_tokens <= 16 < usage(3).cache_read_input_tokens


def test_a_schema_and_a_demanded_tool_hold_even_for_random_weights(client):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    (text,) = client.create(
        **ASKED, output_config={"format": {"type": "json_schema", "schema": schema}}
    ).content
    assert json.loads(text.text)["a"] in (1, 2)
    for choice in ({"type": "tool", "name": "f"}, {"type": "any", "disable_parallel_tool_use": True}):
        (call,) = client.create(
            **ASKED, tools=[{"name": "f", "input_schema": schema}], tool_choice=choice
        ).content
        assert call.input["a"] in (1, 2)


def test_the_package_raises_its_own_errors(client):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error") as refused:
        client.create(**ASKED | {"model": "claude"})
    assert refused.value.request_id.startswith("req_")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.create(**ASKED, system="1" * 300)
