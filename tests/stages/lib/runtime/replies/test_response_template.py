"""A checkpoint's own `response_template` is read as transformers reads it."""

import pytest
from transformers.utils.chat_parsing.response_parser import parse_response

from stages.errors import UnsupportedError
from stages.lib.models.miniatures.tokenizer import write_tokenizer
from stages.lib.models.text_facts import TextFacts
from stages.lib.models.tokenizer import open_tokenizer, text_facts
from stages.lib.runtime.replies.options import Function, ReplyOptions
from stages.lib.runtime.replies.pieces import CallStart, assistant_message
from tests.pipeline.server.qwen import TOOLS
from tests.support.reply_formats import FAMILIES, expected_reply, pieces_of, write_codec
from tests.support.tokenizer_layouts import configure

ANCHOR = "<|im_start|>assistant:"
THOUGHT = {"open": "<plan>", "close": ["</plan>", "</plan>!"]}
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
LISTED = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
HEADED = {"open_pattern": r"\s*<use (?P<name>\w+)>", "close": "</use>", "repeats": True, "transform": NAMED}
TAGS = r"<(?P<key>\w+)(?P<as> json)?>(?P<value>.*?)</>"
CASES = {
    "json": (
        HEADED
        | {"content": "json", "transform": {"function": {"name": "{name}", "arguments": "{content.with}"}}},
        '<use weather>{"with": {"city": "1", "days": "2"}}</use>\n<use now>{"with": {}}</use>',
    ),
    "a dialect": (
        HEADED | {"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}},
        '<use weather>{city:«a "b", c:», hours:[1], note:"{d:"}</use>',
    ),
    "tags": (
        HEADED | {"content": "xml-inline", "content_args": {"tag_pattern": TAGS, "merge_duplicates": True}},
        "<use weather><city>7</><days>2</><metric>true</><hours>[1]</><x>a</><x>b</></use>",
    ),
    "tags that give their type": (
        HEADED
        | {
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": TAGS,
                "value_parser_by": {"group": "as", "parsers": {" json": {"name": "json"}}},
            },
        },
        "<use weather><days>2</><hours json>[1]</></use>",
    ),
    "lines": (HEADED | {"content": "kv-lines"}, "<use weather>\ncity: a: b\ndays: 2\n</use>"),
    "python": (
        {"open": "<use>", "content": "python-call-list", "transform_each": True, "transform": LISTED},
        "<use>[weather(city='a\\n', metric=true, hours=[1, -2], x={'k': None}), now()]",
    ),
    "qwen": (
        {"open_pattern": r"\s*<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
        | {"transform": {"type": "function", "function": "{content}"}},
        '<tool_call>\n{"name": "weather", "arguments": {"city": "' + "a" * 80 + '"}}\n</tool_call>',
    ),
}


def reply_of(folder, fields, ending="", **more):
    template = {"start_anchor": ANCHOR, "fields": fields, **more}
    codec = write_codec(folder, FAMILIES["qwen"].template, ["<plan>", "</use>"], response_template=template)
    return codec, template, expected_reply(codec, TOOLS, ending=ending)


@pytest.mark.parametrize(("ending", "opening"), [("", "<plan>\nHm.</plan>!"), ("<plan>", "Hm.\n</plan>\n")])
@pytest.mark.parametrize(("field", "calls"), CASES.values(), ids=CASES)
def test_a_reply_is_read_as_by_transformers(tmp_path, field, calls, ending, opening):
    fields = {"thinking": THOUGHT, "tool_calls": field, "content": {"close": "<|im_end|>"}}
    codec, template, reply = reply_of(tmp_path, fields, ending)
    text = f"{opening}One moment.\n{calls}"
    theirs = parse_response(text, template, prefix=f"{ANCHOR}<plan>Old.{ANCHOR}{ending}", tools=TOOLS)
    for parts in ([text], text, map(reply.stream().push, codec.encode(text))):
        ours = assistant_message(pieces_of(reply, parts), "")
        assert (ours["reasoning_content"], ours["content"]) == (theirs["thinking"], theirs["content"])
        assert [each["function"] for each in ours["tool_calls"]] == [
            c["function"] for c in theirs["tool_calls"]
        ]


def test_a_call_streams_if_the_template_describes_a_known_format(tmp_path):
    field, text = CASES["qwen"]
    assert reply_of(tmp_path, {"tool_calls": field})[2].parser().push(text[:-20])[0] == CallStart("weather")


def test_a_grammar_would_hide_calls_of_an_unknown_format_and_is_refused(tmp_path):
    codec = reply_of(tmp_path, {"tool_calls": CASES["json"][0]})[0]
    with pytest.raises(UnsupportedError, match="No grammar"):
        expected_reply(codec, TOOLS, ReplyOptions([Function("now", strict=True)]))


def test_the_load_stage_keeps_the_tokenizers_template(tmp_path):
    template = {"start_anchor": ANCHOR, "fields": {"thinking": THOUGHT}}
    write_tokenizer(tmp_path, {"model_type": "llama"})
    configure(tmp_path, response_template=template)
    text_facts(open_tokenizer(tmp_path), tmp_path).write(tmp_path)
    assert TextFacts.read(tmp_path).response_template == template


def test_text_outside_the_fields_is_dropped_and_a_bad_call_is_content(tmp_path):
    fields = {"content": {"open": "<say>", "close": "</say>"}, "tool_calls": CASES["json"][0]}
    pieces = pieces_of(reply_of(tmp_path, fields)[2], "A<say>B</say>C<use f>{</use>")
    assert assistant_message(pieces, "") == {"role": "assistant", "content": "B<use f>{</use>"}


@pytest.mark.parametrize(
    ("field", "more"), [({"open_pattern": "("}, {}), ({"content": "yaml"}, {}), ({}, {"version": 2})]
)
def test_a_template_that_cannot_be_followed_is_refused(tmp_path, field, more):
    with pytest.raises(UnsupportedError, match="response_template"):
        reply_of(tmp_path, {"content": field}, **more)
