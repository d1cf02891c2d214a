"""Reasoning and tool calls, read from text and written under grammars, with no model."""

import json
from functools import cache
from itertools import groupby

import jsonschema
import numpy as np
import pytest

from pipeline.server.errors import ApiError
from pipeline.server.openai.bodies import ChatBody
from pipeline.server.openai.chat import tool_use
from pipeline.server.replies.grammars import reply_grammar
from pipeline.server.replies.parser import Reasoning, ReplyParser, Thinking
from pipeline.server.replies.tool_calls import ToolCall
from stages.lib.models.miniatures.tokenizer import SPECIAL_IDS, STOP_TOKEN_IDS, _tokenizer
from stages.lib.runtime.sampling.grammar import GrammarCompiler
from tests.pipeline.server.qwen import MARKERS, TEMPLATES, TOOLS, tool

JSON_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
OSLO = ToolCall("weather", {"city": "Oslo", "days": 2})


def xml_call(name="weather", **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def request(**fields):
    return ChatBody.parse(json.dumps({"messages": [{"role": "user", "content": ""}], **fields}).encode())


def parsed(texts, thinking, tools):
    parser = ReplyParser(thinking, tools and tools.parse)
    pieces = [*(piece for text in texts for piece in parser.push(text)), *parser.finish()]
    joined = []
    for kind, group in groupby(pieces, type):
        run = list(group)
        if kind is Reasoning:
            joined.append(Reasoning("".join(piece.text for piece in run)))
        else:
            joined += ["".join(run)] if kind is str else run
    return joined


REPLIES = {
    "plain": ("json", "OPTIONAL", "\n a < b <tool\n", ["\n a < b <tool\n"]),
    "thought": ("json", "OPTIONAL", "<think>\nA\n\nB\n</think>\n\nC", [Reasoning("A\n\nB"), "C"]),
    "empty thought": ("json", "OPTIONAL", "<think>\n\n</think>\n\nC", ["C"]),
    "begun thought": ("xml", "BEGUN", "A <b>\n</think>\n\nC</think>", [Reasoning("A <b>"), "C</think>"]),
    "cut thought": ("xml", "BEGUN", "A</thi", [Reasoning("A</thi")]),
    "no thinking": ("json", "NEVER", "<think>A</think>", ["<think>A</think>"]),
    "two calls": ("json", "NEVER", f"Wait.\n{JSON_CALL}\n{JSON_CALL}\n", ["Wait.", OSLO, OSLO]),
    "call in a thought": ("json", "BEGUN", f"{JSON_CALL}</think>{JSON_CALL}", [Reasoning(JSON_CALL), OSLO]),
    "cut call": ("json", "NEVER", f"A\n{JSON_CALL[:30]}", [f"A\n{JSON_CALL[:30]}"]),
    "broken call": ("json", "NEVER", "<tool_call>[1]</tool_call>B", ["<tool_call>[1]</tool_call>B"]),
    "marker in an argument": (
        "json",
        "NEVER",
        JSON_CALL.replace("Oslo", "</tool_call>"),
        [ToolCall("weather", {"city": "</tool_call>", "days": 2})],
    ),
    "xml": (
        "xml",
        "BEGUN",
        f"A\n</think>\n\nB\n\n{xml_call(city='Oslo', days=2)}",
        [Reasoning("A"), "B", OSLO],
    ),
    "xml types": (
        "xml",
        "NEVER",
        xml_call(city=1984, metric=True, note=None, hours=[1, 2], unit="C", other='{"a": 1}'),
        [
            ToolCall(
                "weather",
                {
                    "city": "1984",
                    "metric": True,
                    "note": None,
                    "hours": [1, 2],
                    "unit": "C",
                    "other": {"a": 1},
                },
            )
        ],
    ),
    "xml keeps a string": (
        "xml",
        "NEVER",
        xml_call(city='  "a"\n\n', note=7),
        [ToolCall("weather", {"city": '  "a"\n\n', "note": "7"})],
    ),
    "xml without arguments": ("xml", "NEVER", xml_call("now"), [ToolCall("now", {})]),
    "xml with stray text": ("xml", "NEVER", *[text := xml_call(a=1).replace("</f", "b</f"), [text]]),
}


@pytest.mark.parametrize(("format", "thinking", "text", "expected"), REPLIES.values(), ids=REPLIES)
def test_a_reply_reads_the_same_wherever_it_is_cut(format, thinking, text, expected):
    tools = tool_use(request(tools=TOOLS), TEMPLATES[format])
    for texts in (list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))):
        assert parsed(texts, Thinking[thinking], tools) == expected


@pytest.mark.parametrize(
    ("prompt", "template", "expected"),
    [
        ("assistant\n<think>\n", "</think>", "BEGUN"),
        ("assistant\n", "</think>", "OPTIONAL"),
        ("assistant\n<think>\n\n</think>\n\n", "</think>", "NEVER"),
        ("assistant\n", "", "NEVER"),
    ],
)
def test_the_prompt_says_whether_reasoning_follows(prompt, template, expected):
    assert Thinking.after(prompt, template) is Thinking[expected]


@cache
def vocabulary(markers_are_tokens):
    tokenizer = _tokenizer(SPECIAL_IDS)
    tokenizer.add_tokens(MARKERS * markers_are_tokens)
    return tokenizer, GrammarCompiler(tokenizer.to_str(), STOP_TOKEN_IDS)


def constraint(body, format, thinking, markers_are_tokens=True):
    tools, (_, compiler) = tool_use(body, TEMPLATES[format]), vocabulary(markers_are_tokens)
    grammar = reply_grammar(body.answer_schema, tools, Thinking[thinking], compiler.special_token)
    return compiler.constraints(grammar, 1)[0]


def allows(text, body, format, thinking, markers_are_tokens):
    follower = constraint(body, format, thinking, markers_are_tokens)
    for token in [*vocabulary(markers_are_tokens)[0].encode(text).ids, STOP_TOKEN_IDS[0]]:
        follower.mask(logits := np.zeros(520, np.float32))
        if logits[token]:
            return False
        follower.accept(token)
    return True


SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
NOW = {"type": "function", "function": {"name": "now"}}
ONLY_NOW = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NOW]}}
PROMISES = {
    "schema after a thought": (
        {"response_format": SCHEMA},
        "BEGUN",
        ["A\n</think>\n\n1"],
        ["1", "A</think>\n\nB"],
    ),
    "schema, thought or none": (
        {"response_format": SCHEMA},
        "OPTIONAL",
        ["1", "<think>A</think>\n\n1"],
        ["A"],
    ),
    "schema or a call": ({"response_format": SCHEMA, "tools": TOOLS}, "NEVER", ["1", "@"], ["A", "A@"]),
    "required": (
        {"tools": TOOLS, "tool_choice": "required"},
        "BEGUN",
        ["</think>\n\n@\n@"],
        ["</think>\n\nA"],
    ),
    "named": ({"tools": TOOLS, "tool_choice": NOW}, "NEVER", [], ["@", ""]),
    "a subset": ({"tools": TOOLS, "tool_choice": ONLY_NOW}, "NEVER", ["A"], ["@"]),
    "one call": ({"tools": TOOLS, "parallel_tool_calls": False}, "NEVER", ["A", "A\n@", "@"], ["@\n@"]),
}
"""The fields of a request, its thinking, and replies that are allowed and not. `@` stands for a call."""


@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize("format", TEMPLATES)
@pytest.mark.parametrize(("fields", "thinking", "allowed", "refused"), PROMISES.values(), ids=PROMISES)
def test_a_grammar_allows_what_was_promised(fields, thinking, allowed, refused, format, markers_are_tokens):
    call = JSON_CALL if format == "json" else xml_call(city="Oslo", days=2)
    for text in allowed + refused:
        verdict = allows(text.replace("@", call), request(**fields), format, thinking, markers_are_tokens)
        assert verdict == (text in allowed), text


@pytest.mark.parametrize("format", TEMPLATES)
def test_whatever_is_sampled_for_a_strict_tool_follows_its_schema(format):
    body = request(tools=[tool(strict=True)], tool_choice="required", parallel_tool_calls=False)
    tokenizer, _ = vocabulary(True)
    random, names = np.random.default_rng(0), set()
    for _ in range(20):
        follower, ids = constraint(body, format, "NEVER"), []
        while not ids or ids[-1] not in STOP_TOKEN_IDS:
            logits = random.gumbel(size=520).astype(np.float32)
            follower.mask(logits)
            if np.isfinite(logits).sum() > 100:  # A string ends only where chance spells its end, so help it.
                tail = tokenizer.decode(ids[-12:]).rpartition("<")[2]
                in_tag = format == "xml" and "/parameter>".startswith(tail)
                ending = "/parameter>"[len(tail) :][:1] if in_tag else ""
                logits[tokenizer.token_to_id(ending or '<"'[format == "json"])] += 30 if ending else 5
            ids.append(int(logits.argmax()))
            follower.accept(ids[-1])
        (call,) = parsed([tokenizer.decode(ids)], Thinking.NEVER, tool_use(body, TEMPLATES[format]))
        jsonschema.validate(call.arguments, body.tools[0].function.parameters)
        names |= call.arguments.keys()
    assert len(names) >= 5


@pytest.mark.parametrize(
    ("city", "cause"),
    [({"type": "string", "pattern": "a+"}, "`pattern`"), ({"$ref": "#/properties/city"}, "refers to itself")],
)
def test_what_a_bare_string_cannot_promise_is_refused(city, cause):
    function = {"name": "f", "strict": True, "parameters": {"properties": {"city": city}}}
    with pytest.raises(ApiError, match=cause):
        constraint(request(tools=[{"type": "function", "function": function}]), "xml", "NEVER")
