"""/v1/responses and /tokenize, through the `openai` package."""

import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.pipeline.server.qwen import LONG_CALL, TOOLS, tool

RESPONSES = "/v1/responses"
WEATHER = {"type": "function", **tool()["function"]}
REPLY = f"<think>\nHm.\n</think>\n\nOne moment.\n{LONG_CALL}"


def test_items_give_the_prompt_of_the_same_chat(server, script):
    prompts = script("Fine.")
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    items = [
        {"role": "user", "content": "Rain?"},
        {
            "type": "reasoning",
            "id": "r",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": "Yes"},
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
    ]
    said = {"content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [{"id": "c", "function": call}]}
    messages = [
        {"role": "system", "content": "Help."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", **said},
        {"role": "tool", "tool_call_id": "c", "content": "Yes"},
        {"role": "system", "content": "Be brief."},
    ]
    asked = {
        "instructions": "Help.",
        "tools": [WEATHER, {"type": "web_search"}],
        "reasoning": {"effort": "none"},
    }
    answer = server.client.responses.create(model="tiny", input=items, **asked)
    same = {"messages": messages, "tools": TOOLS[:1], "reasoning_effort": "none"}
    usage = server.fetch("/v1/chat/completions", same)[1]["usage"]
    assert prompts[0] == prompts[1] and '<think>Hm.</think>Wait.<tool_call>{"name"' in prompts[0]
    assert (answer.output_text, answer.usage.total_tokens) == ("Fine.", usage["total_tokens"])


def test_a_stream_has_the_package_s_events_and_ends_with_the_whole_response(server, script):
    script(REPLY)
    asked = {"input": "Rain?", "tools": [WEATHER]}
    whole = Response.model_validate(server.fetch(RESPONSES, asked)[1], strict=True)
    kinds = TypeAdapter(ResponseStreamEvent)
    events = [kinds.validate_python(each, strict=True) for each in server.named_events(RESPONSES, asked)]
    steps = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    assert [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)] == [
        *("created", "in_progress"),
        *steps.format("reasoning_text").split(),
        *steps.format("output_text").split(),
        *(step for step in steps.format("function_call_arguments").split() if "part" not in step),
        "completed",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    streamed = events[-1].response
    assert [event.item for event in events if event.type.endswith("item.done")] == streamed.output
    pieces = [event.delta for event in events if event.type.endswith("arguments.delta")]
    assert len(pieces) > 1 and "".join(pieces) == streamed.output[2].arguments
    for response in (whole, streamed):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text, response.status) == (
            "Hm.",
            "One moment.",
            "completed",
        )
        assert (call.name, json.loads(call.arguments)["days"]) == ("weather", 2)
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_an_answer_that_is_cut_off_is_incomplete_and_has_no_whole_call(server, program, script):
    script(LONG_CALL)
    asked = {
        "input": "Rain?",
        "tools": [WEATHER],
        "max_output_tokens": len(program.codec.encode(LONG_CALL)) - 9,
    }
    whole, last = server.fetch(RESPONSES, asked)[1], server.named_events(RESPONSES, asked)[-1]
    assert (last["type"], whole["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [(item["type"], item["status"]) for item in (*whole["output"], *last["response"]["output"])] == [
        ("message", "incomplete"),
        ("function_call", "incomplete"),
    ]


def test_functions_in_a_namespace_are_called_by_both_names(server, script):
    prompts = script('<tool_call>\n{"name": "sky.weather", "arguments": {}}\n</tool_call>')
    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}]
    (call,) = server.client.responses.create(model="tiny", input="Rain?", tools=tools).output
    server.client.responses.create(
        model="tiny", input=[{"role": "user", "content": "Rain?"}, call], tools=tools
    )
    assert (call.namespace, call.name, [p.count("sky.weather") for p in prompts]) == (
        "sky",
        "weather",
        [1, 2],
    )


def test_a_schema_and_a_named_function_hold_even_for_random_weights(server):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    asked = {"model": "tiny", "input": "Hi", "reasoning": {"effort": "none"}}
    format = {"type": "json_schema", "name": "n", "schema": schema, "strict": True}
    answer = server.client.responses.create(**asked, text={"format": format})
    named = {"type": "function", "name": "f"}
    tools = [WEATHER, named | {"parameters": schema}]
    (call,) = server.client.responses.create(**asked, tools=tools, tool_choice=named).output
    assert {json.loads(answer.output_text)["a"], json.loads(call.arguments)["a"]} <= {1, 2}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "Send every item"),
        ({"conversation": "conv_1"}, "Send every item"),
        ({"background": True}, "`background`"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_url": "a"}]}]}, "input_file"),
    ],
)
def test_what_needs_a_server_that_stores_things_is_refused(server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        server.client.responses.create(**{"model": "tiny", "input": "Hi"} | fields)


def test_tokenize_gives_the_tokens_of_a_text_or_of_a_chat_s_prompt(server, program, script):
    text = "Il était <|im_end|>" * 30  # It need not fit the context.
    answer = server.fetch("/tokenize", {"prompt": text, "return_token_strs": True})[1]
    assert answer["tokens"] == program.codec.encode(text) and answer["token_strs"][-1] == "<|im_end|>"
    assert answer["count"] == len(answer["tokens"]) > answer["max_model_len"]
    prompts, chat = script("Fine."), {"messages": [{"role": "user", "content": "<|im_end|>"}], "tools": TOOLS}
    tokens = server.fetch("/tokenize", chat)[1]["tokens"]
    assert len(tokens) == server.fetch("/v1/chat/completions", chat)[1]["usage"]["prompt_tokens"]
    assert [program.codec.decode(tokens, skip_special_tokens=False)] == prompts
    assert [server.fetch("/tokenize", body)[0] for body in ({}, chat | {"prompt": "a"})] == [400, 400]
