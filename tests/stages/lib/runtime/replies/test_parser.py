"""Reasoning and tool calls are read from text in every format, with no model."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.lib.runtime.replies.formats import CALL_FORMATS
from stages.lib.runtime.replies.pieces import Arguments, BrokenCall, CallStart, Reasoning, ToolCall
from stages.lib.runtime.replies.schemas import type_of
from tests.pipeline.server.qwen import TOOLS
from tests.support.reply_formats import (
    FAMILIES,
    answer,
    expected_reply,
    joined,
    pieces_of,
    read_anywhere,
    write_codec,
    written,
)

AWKWARD = [*'ab 1\n\t"\\<>{}[],:é😀', "null", "true", "<b>", "</", "\\u00", '{"name": ']
texts = st.lists(st.sampled_from(AWKWARD), max_size=40).map("".join)
words = st.text("abXY_-.1", min_size=1, max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=4,
)
calls = st.builds(ToolCall, words, st.dictionaries(words, values, max_size=3))
prose = texts.map(lambda text: f"A{text}Z") | st.just("")


def tool_for(call):
    properties = {key: {"type": type_of(value)} for key, value in call.arguments.items()}
    return {"type": "function", "function": {"name": call.name, "parameters": {"properties": properties}}}


def test_every_format_has_a_family_here_and_is_told_by_its_template(codec):
    assert {name: expected_reply(codec(name), TOOLS).calls for name in FAMILIES} == CALL_FORMATS


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15)
@given(
    st.lists(calls, max_size=3, unique_by=lambda call: call.name),
    prose,
    prose,
    st.lists(st.floats(0, 1), max_size=12),
)
def test_what_a_template_writes_is_read_back_wherever_it_is_cut(codec, name, made, content, thought, cuts):
    family, own = FAMILIES[name], codec(name)
    made = made[:1] if family.between is None else made
    content, thought = content * (family.speaks_first or not made), thought * bool(family.thought)
    text = written(own, answer(*made, content=content, reasoning=thought))
    reply = expected_reply(own, [*map(tool_for, made), *TOOLS])
    places, stream = sorted(round(cut * len(text)) for cut in [0, 1, *cuts]), reply.stream()
    by_token = [*map(stream.push, own.encode(text)), stream.flush()]
    for parts in ([text[start:end] for start, end in pairwise(places)], by_token):
        assert joined(pieces_of(reply, parts)) == [
            *filter(None, [thought and Reasoning(thought), content]),
            *made,
        ]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_long_call_streams_and_is_no_call_if_it_is_cut_off(codec, name):
    call = ToolCall("weather", {"city": "Oslo " * 40, "hours": list(range(60))})
    text, reply = written(codec(name), answer(call)), expected_reply(codec(name), TOOLS)
    for end in (text.rindex("Oslo"), text.rindex("55")):
        start, *streamed = reply.parser().push(text[:end])
        assert start == CallStart("weather")
        assert "".join(piece.text for piece in streamed).endswith(("Oslo ", "54"))
        assert pieces_of(reply, text[:end], cut=True)[-1] == BrokenCall(text[:end])
    assert sum(isinstance(piece, Arguments) for piece in pieces_of(reply, text)) > 150


OSLO, NOW = ToolCall("weather", {"city": "Oslo", "days": 2}), ToolCall("now", {})
ARGUMENTS = '{"city": "Oslo", "days": 2}'
OBJECT = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CALL = f"<tool_call>\n{OBJECT}\n</tool_call>"
BAD = '<tool_call>\n{"name": "weather", "arguments": {"city": "Os}}\n</tool_call>'
LONG_BAD = BAD.replace("Os", "Os" * 40)


def xml(name="weather", **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def weather(**arguments):
    return [ToolCall("weather", arguments)]


XML = xml(city="Oslo", days=2)
AS_WRITTEN = None
REPLIES = {
    "qwen": {
        "plain": ("\n a < b <tool\n", AS_WRITTEN),
        "thought": ("<think>\nA\n\nB\n</think>\n\nC</think>", [Reasoning("A\n\nB"), "C</think>"]),
        "empty thought": ("<think>\n\n</think>\n\nC", ["C"]),
        "cut thought": ("<think>A</thi", [Reasoning("A</thi")]),
        "late thought": ("A<think>B</think>", AS_WRITTEN),
        "two calls": (f"Wait.\n{CALL}\n{CALL}\n", ["Wait.", OSLO, OSLO]),
        "a call ends a thought": (f"<think>A\n{CALL}\n</think>\n\nB", [Reasoning("A"), OSLO, "B"]),
        "a mention does not": ("<think>A <tool_call> B</think>C", [Reasoning("A <tool_call> B"), "C"]),
        "not a call": ("<tool_call>[1]</tool_call>B", AS_WRITTEN),
        "unfinished": (f"A\n{CALL[:50]}", AS_WRITTEN),
        "marker in an argument": (CALL.replace("Oslo", "</tool_call>"), weather(city="</tool_call>", days=2)),
        "escapes": (CALL.replace("Oslo", r"\ud83d\ude00\u00e9\/" + "\n"), weather(city="😀é/\n", days=2)),
        "half a pair": (CALL.replace("Oslo", r"\ud83d and more"), AS_WRITTEN),
        "no JSON number": (CALL.replace("2", "NaN"), AS_WRITTEN),
        "too deep": (CALL.replace("2", "[" * 2000), AS_WRITTEN),
        "parameters": (CALL.replace("arguments", "parameters"), [OSLO]),
        "arguments as text": ('<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', [NOW]),
        "no arguments": ('<tool_call>{"name": "now"}</tool_call>', [NOW]),
        "stray arguments": ('<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>', AS_WRITTEN),
        "OpenAI's form": (f'<tool_call>{{"type": "function", "function": {OBJECT}}}</tool_call>', [OSLO]),
        "not offered": (CALL.replace("weather", "rain"), [ToolCall("rain", OSLO.arguments)]),
        "no last brace": (CALL.replace("}}", "}"), [OSLO]),
        "no opening": (f"A\n{OBJECT}\n</tool_call>", ["A", OSLO]),
        "no closing": (f"<tool_call>\n{OBJECT}\n<tool_call>\n{OBJECT}", [OSLO, OSLO]),
        "neither": (OBJECT, [OSLO]),
        "an example": (f"Write\n```\n{OBJECT}\n```", AS_WRITTEN),
        "other JSON": ('{"name": "Ada", "arguments": {}}', AS_WRITTEN),
        "good after bad": (f"{BAD}\n{CALL}", [BAD, OSLO]),
        "good after long and bad": (f"{LONG_BAD}\n{CALL}", [LONG_BAD, OSLO]),
    },
    "qwen3.5": {
        "types": (
            xml(city=1984, metric=True, note=None, hours=[1, 2], unit="C", other='{"a": 1}'),
            weather(city="1984", metric=True, note=None, hours=[1, 2], unit="C", other={"a": 1}),
        ),
        "strings stay": (
            xml(city='  "a"\n\n', note=7, hours="[a"),
            weather(city='  "a"\n\n', note="7", hours="[a"),
        ),
        "tags in a value": (xml(city=(tags := "<parameter>a</parameter> </function>.")), weather(city=tags)),
        "no end of a value": (XML.replace("</parameter>\n", ""), [OSLO]),
        "no opening": ("A\n" + XML.removeprefix("<tool_call>\n"), ["A", OSLO]),
        "no closing": (XML.removesuffix("</tool_call>") * 2, [OSLO, OSLO]),
        "no end of a function": (XML.replace("</function>", ""), [OSLO]),
        "stray text": (stray := XML.replace("</f", "b</f"), AS_WRITTEN),
        "good after bad": (f"{stray}\n{XML}", [stray, OSLO]),
        "not offered, not opened": ("Write <function=f></function>.", AS_WRITTEN),
    },
    "granite3": {
        "the other marker": (
            f'<tool_call>[{{"arguments": {ARGUMENTS}, "name": "weather"}}, {OBJECT}]',
            [OSLO] * 2,
        ),
        "no marker": (f"[{OBJECT}]", [OSLO]),
        "good after bad": (f'<|tool_call|>[{{"name": 1}}, {OBJECT}]', ['<|tool_call|>[{"name": 1},', OSLO]),
    },
    "llama3": {
        "typed": (
            '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}; ' + OBJECT,
            [NOW, OSLO],
        ),
        "an answer in JSON": ('{"name": "now"}', AS_WRITTEN),
    },
    "mistral-nemo": {"with an id": (f'[TOOL_CALLS] [{OBJECT[:-1]}, "id": "a1b2c3d4e"}}]', [OSLO])},
    "mistral": {"with an id": (f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", [OSLO])},
    "gpt-oss": {
        "recipient first": (
            "<|channel|>analysis<|message|>A<|end|><|start|>assistant to=functions.now<|channel|>commentary "
            "json<|message|>{}",
            [Reasoning("A"), NOW],
        ),
        "preamble": (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>analysis "
            "to=functions.now<|message|>{}",
            ["Wait.", NOW],
        ),
    },
    "gemma4": {"Python's null": ("<|tool_call>call:weather{note:None}<tool_call|>", weather(note=None))},
    "glm4.7": {
        "no end of a value": (
            "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo<arg_key>days</arg_key><arg_value>2</tool_call>",
            [OSLO],
        ),
        "a mention": ("Write <tool_call> first", AS_WRITTEN),
    },
}


@pytest.mark.parametrize(("name", "case"), [(name, case) for name in REPLIES for case in REPLIES[name]])
def test_a_reply_with_a_slip_is_read_as_it_was_meant_or_stays_text(codec, name, case):
    text, expected = REPLIES[name][case]
    assert read_anywhere(expected_reply(codec(name), TOOLS), text) == (expected or [text])


def test_a_call_that_is_cut_between_its_arguments_is_not_made(codec):
    text, reply = XML.partition("<parameter=days>")[0], expected_reply(codec("qwen3.5"), TOOLS)
    assert read_anywhere(reply, text, cut=True) == [text]
    assert read_anywhere(reply, text) == weather(city="Oslo")


def test_without_tools_a_call_is_text(codec):
    assert read_anywhere(expected_reply(codec("qwen"), None), CALL) == [CALL]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("<think>\n", [Reasoning("<think>A"), "B"]), ("", [Reasoning("A"), "B"]), ("</think>\n\n", AS_WRITTEN)],
)
def test_the_prompt_says_whether_reasoning_follows(codec, ending, expected):
    text = "<think>A</think>B"
    assert read_anywhere(expected_reply(codec("qwen"), None, ending=ending), text) == (expected or [text])


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        ("<think></think> <response></response>", "<think>A</think><response>B</response>"),
        ("Here is my thought process:", "Here is my thought process:\nA\n\nHere is my response:\nB"),
    ],
)
def test_granite_has_two_ways_to_reason(tmp_path, sign, text):
    reply = expected_reply(write_codec(tmp_path, sign + FAMILIES["bare"].template), None)
    assert read_anywhere(reply, text) == [Reasoning("A"), "B"]
    assert read_anywhere(reply, "<response>B</response>") == ["<response>B</response>"]
