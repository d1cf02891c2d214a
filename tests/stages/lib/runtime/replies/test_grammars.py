"""Replies are written under grammars in every format, with no model."""

import re
from dataclasses import replace
from functools import cache
from itertools import product

import jsonschema
import numpy as np
import pytest

from stages.errors import InputError
from stages.lib.runtime.replies.grammars import reply_constraints
from stages.lib.runtime.replies.options import Function, ReplyOptions
from stages.lib.runtime.replies.pieces import Reasoning, ToolCall
from stages.lib.runtime.sampling.grammar import GrammarCompiler
from tests.pipeline.server.qwen import TOOLS
from tests.support.reply_formats import END_ID, FAMILIES, answer, expected_reply, read_anywhere, written

WEATHER = Function("weather", TOOLS[0]["function"]["parameters"])
OFFERED = ReplyOptions([WEATHER, Function("now")])
OSLO = ToolCall("weather", {"city": "Oslo", "days": 2, "note": None, "hours": [1, 2], "unit": "°F"})
SHORT, NOW = ToolCall("weather", {"city": "Oslo", "days": 2, "note": None, "unit": "°F"}), ToolCall("now", {})
SIZE = 530


@cache
def compiler(codec):
    return GrammarCompiler(codec.vocabulary_json(), [END_ID])


def follower(codec, options, ending=""):
    reply = expected_reply(codec, TOOLS, options, ending)
    return reply, reply_constraints(reply, compiler(codec), 1)[0]


def allows(constraint, codec, text):
    for token in [*codec.encode(text), END_ID]:
        constraint.mask(logits := np.zeros(SIZE, np.float32))
        if logits[token]:
            return False
        constraint.accept(token)
    return True


OBJECT = {"properties": {"name": {"type": "integer"}}, "type": "object"}
PROMISES = {
    "a schema": (ReplyOptions(schema={"type": "integer"}), [["1"]], [["A"], [SHORT]]),
    "a schema or a call": (replace(OFFERED, schema=OBJECT), [['{"name": 1}'], ["{}"], [OSLO]], [["A"]]),
    "required": (replace(OFFERED, required=True), [[OSLO], [NOW, SHORT]], [["A"], ["A", NOW]]),
    "a subset": (replace(OFFERED, allowed=["now"]), [["A"], ['{"a": 1}'], [NOW], ["A", NOW]], [[SHORT]]),
    "one call": (replace(OFFERED, parallel=False), [["A"], [SHORT]], [[NOW, NOW]]),
    "strict": (
        ReplyOptions([replace(WEATHER, strict=True)]),
        [["A"], [SHORT]],
        [[ToolCall("weather", {"city": "Oslo"})], [ToolCall("weather", {"city": "Oslo", "days": 10})]],
    ),
}
"""The options, and the replies that they allow and refuse."""
USUAL = [(name, False) for name in ("qwen", "llama3", "gpt-oss", "gemma4", "deepseek-v4")] + [
    ("qwen3.5", True)
]


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        pytest.param(*cell, marks=[pytest.mark.exhaustive] * (cell not in USUAL))
        for cell in product(FAMILIES, [False, True])
    ],
)
def test_a_grammar_allows_what_was_promised_and_the_parser_reads_it(codec, name, plain):
    family, own = FAMILIES[name], codec(name, plain)
    for promise, (options, allowed, refused) in PROMISES.items():
        for parts in allowed + refused:
            made = [part for part in parts if isinstance(part, ToolCall)]
            content = "".join(part for part in parts if isinstance(part, str))
            if (made[1:] and family.between is None) or (made and content and not family.speaks_first):
                continue
            for thought in {"", "Hm" * bool(family.thought)}:
                text = written(own, answer(*made, content=content, reasoning=thought))
                reply, constraint = follower(own, options)
                assert allows(constraint, own, text) == (parts in allowed), (promise, text)
                if parts in allowed:
                    assert read_anywhere(reply, text) == [Reasoning(thought)] * bool(thought) + parts


@pytest.mark.parametrize("plain", [False, True], ids=["tokens", "plain"])
def test_a_call_in_the_reasoning_or_without_its_opening_is_constrained_too(codec, plain):
    own, options = codec("qwen3.5", plain), replace(OFFERED, allowed=["now"])
    for call, is_allowed in ((NOW, True), (SHORT, False)):
        text = written(own, answer(call))
        for reply in (f"A\n{text}", "A</think>B" + text.removeprefix("<tool_call>")):
            assert allows(follower(own, options, "<think>\n")[1], own, reply) == is_allowed


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [("granite3", "<|tool_call|>", "<tool_call>"), ("llama3", "", "<|python_tag|>")],
)
def test_a_call_with_another_opening_is_constrained_too(codec, name, usual, other):
    for call, is_allowed in ((NOW, True), (SHORT, False)):
        text = other + written(codec(name), answer(call)).removeprefix(usual)
        reply, constraint = follower(codec(name), replace(OFFERED, allowed=["now"]))
        assert allows(constraint, codec(name), text) == is_allowed
        assert read_anywhere(reply, text) == [call]


STRICT = {
    "type": "object",
    "properties": {
        "day": {"type": "string", "format": "date"},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-Z]{3}$"}, {"type": "null"}]},
        "word": {"type": "string", "minLength": 2, "maxLength": 4},
        "note": {"type": ["string", "null"], "maxLength": 3},
        **{key: WEATHER.parameters["properties"][key] for key in ("days", "metric", "hours", "unit")},
    },
    "required": ["day", "word"],
    "additionalProperties": False,
    "$defs": WEATHER.parameters["$defs"],
}


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "glm4.7", "deepseek-v4"])
def test_whatever_is_sampled_for_a_strict_tool_follows_its_schema(codec, name):
    own, random, keys = codec(name), np.random.default_rng(0), set()
    options = ReplyOptions([Function("f", STRICT, strict=True)], required=True, parallel=False)
    for _ in range(10):
        (reply, constraint), ids = (
            follower(own, options, "<channel|>" if name == "gemma4" else "</think>"),
            [],
        )
        while END_ID not in ids:
            logits = random.gumbel(size=SIZE).astype(np.float32)
            logits[512:] += 4
            constraint.mask(logits)
            ids.append(int(logits.argmax()))
            constraint.accept(ids[-1])
        call = read_anywhere(reply, "".join(map(reply.stream().push, ids)))[-1]
        jsonschema.validate(call.arguments, STRICT, format_checker=jsonschema.FormatChecker())
        keys |= call.arguments.keys()
    assert len(keys) >= 6


HARD = {
    "pattern": {"type": "string", "pattern": "^(?!x).*$", "maxLength": 2},
    "oneOf": {"oneOf": [{"type": "string", "maxLength": 2}, {"type": "string", "maxLength": 1}]},
    "propertyNames": {"type": "string", "maxLength": 2, "propertyNames": {"maxLength": 1}},
    "format": {"type": "string", "format": "colour", "maxLength": 2},
}


@pytest.mark.parametrize("keyword", HARD)
def test_a_keyword_that_cannot_be_enforced_fails_only_a_strict_schema(codec, keyword):
    own, schema = codec("qwen"), {"type": "object", "properties": {"pattern": HARD[keyword]}}
    loose = Function("paint", schema)
    for value, is_allowed in (("ab", True), ("abc", False)):
        call = written(own, answer(ToolCall("paint", {"pattern": value})))
        assert allows(follower(own, ReplyOptions([loose], required=True))[1], own, call) == is_allowed
        constraint = follower(own, ReplyOptions(schema=schema, strict_schema=False))[1]
        assert allows(constraint, own, f'{{"pattern": "{value}"}}') == is_allowed
    with pytest.raises(InputError, match=f"the tool paint .*{re.escape(keyword)}"):
        follower(own, ReplyOptions([WEATHER, replace(loose, strict=True)]))
    with pytest.raises(InputError, match=f"The schema cannot .*{keyword}"):
        follower(own, ReplyOptions(schema=schema))


def test_constants_may_be_spelt_as_in_python(codec):
    own = codec("qwen3.5")
    text = written(own, answer(ToolCall("weather", {"city": "", "days": 1, "metric": True, "note": None})))
    text = text.replace("true", "True").replace("null", "None")
    assert allows(follower(own, replace(OFFERED, required=True))[1], own, text)


def test_too_many_patterns_are_refused_before_any_is_compiled(codec):
    schema = {"properties": {str(at): {"pattern": "a"} for at in range(60)}}
    with pytest.raises(InputError, match="1000 patterns"):
        follower(codec("qwen"), ReplyOptions([Function(f"f{at}", schema) for at in range(17)], required=True))


def test_a_parameter_may_refer_to_another(codec):
    properties = {"a": {"type": "integer"}, "b": {"type": "array", "items": {"$ref": "#/properties/a"}}}
    own, options = codec("qwen3.5"), ReplyOptions([Function("f", {"properties": properties})], required=True)
    for value, is_allowed in (([1], True), (["1"], False)):
        call = written(own, answer(ToolCall("f", {"b": value})))
        assert allows(follower(own, options)[1], own, call) == is_allowed


def test_a_parameter_that_refers_to_itself_is_refused_by_its_tools_name(codec):
    function = Function("loop", {"properties": {"a": {"$ref": "#/properties/a"}}}, strict=True)
    with pytest.raises(InputError, match="loop"):
        follower(codec("qwen3.5"), ReplyOptions([function]))
