"""Earlier calls and late instructions are put into a form that the model's template takes."""

import re

import pytest

from stages.lib.runtime.replies.pieces import ToolCall
from stages.lib.runtime.text.conversation import Conversation
from tests.support.reply_formats import FAMILIES, QUESTION, answer, write_codec

CALLS = answer(ToolCall("a", {"x": "<|im_end|>"}), ToolCall("b", {}))
RESULTS = [{"role": "tool", "tool_call_id": f"call_{at}", "content": f"result {at}"} for at in (1, 0)]
TURNS = "{% for m in messages %}CHECK<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}"


def test_calls_that_a_template_leaves_out_are_spelt_as_the_model_wrote_them(tmp_path):
    template = "{# <|start_of_role|> <|tool_call|> #}" + TURNS.replace("CHECK", "")
    codec, asked = write_codec(tmp_path, template, ["<|tool_call|>"]), Conversation([QUESTION, CALLS])
    calls = '[{"name": "a", "arguments": {"x": "<|im_end|>"}}, {"name": "b", "arguments": {}}]'
    assert codec.render(asked).endswith(f"assistant:<|tool_call|>{calls}<|im_end|>")
    ids = codec.encode_chat(asked)
    assert [ids.count(*codec.encode(token)) for token in ("<|tool_call|>", "<|im_end|>")] == [1, 2]


def test_mistral_gets_ids_of_nine_characters_that_still_match(tmp_path):
    ids = "{% for c in m.tool_calls %}({{ c.id }}){% endfor %}{{ '(%s)' % m.tool_call_id if m.tool_call_id }}"
    codec = write_codec(tmp_path, "[TOOL_CALLS]" + TURNS.replace("CHECK", ids))
    a, b, *answered = re.findall(r"\((\w{9})\)", codec.render(Conversation([QUESTION, CALLS, *RESULTS])))
    assert a != b and answered == [b, a]


@pytest.mark.parametrize("name", ["llama3", "gpt-oss"])
def test_a_format_of_one_call_a_turn_gets_each_call_before_its_result(codec, name):
    assert FAMILIES[name].between is None
    text = codec(name).render(Conversation([QUESTION, CALLS, *RESULTS]))
    assert re.findall(r'(?:"|functions\.)([ab])\b|result (\d)', text) == [
        ("a", ""),
        ("", "0"),
        ("b", ""),
        ("", "1"),
    ]


@pytest.mark.parametrize("role", ["system", "developer"])
def test_instructions_that_a_template_refuses_are_merged(tmp_path, role):
    check = "{{ raise_exception('No.') if m.role == 'developer' or (m.role == 'system' and not loop.first) }}"
    codec = write_codec(tmp_path, TURNS.replace("CHECK", check))
    turns = [(role, "A"), ("system", "B"), ("user", "C"), ("assistant", "D"), (role, "E"), ("user", "F")]
    asked = Conversation([{"role": own, "content": text} for own, text in turns])
    merged = ("system:A\n\nB", "user:C", "assistant:D", "user:E\n\nF")
    assert codec.render(asked) == "".join(f"<|im_start|>{turn}<|im_end|>" for turn in merged)
    assert "later system message" in codec.notes(asked)[0]
