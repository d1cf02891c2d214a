"""Conversations are rendered as transformers renders them, and every message reaches the model."""

import json

import pytest
from transformers import AutoTokenizer

from stages.errors import InputError
from stages.lib.runtime.chat_template import ChatTemplate
from stages.lib.runtime.conversation import Conversation
from tests import tokenizer_layouts as layouts
from tests.tokenizer_layouts import new_checkpoint, stored

EVERY_FEATURE = """\
{%- set state = namespace(turns=0) %}
{{ eos_token }}{{ strftime_now("%Y") | length }}{{ dict(a=1) }}{{ documents }}
{% if tools is not none %}
    {{ tools | tojson(indent=1) }}
{% endif %}
{% for message in messages %}
    {% if message.role == "skipped" %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
<|im_start|>{{ message.role }} {{ state.turns }} {{ message.name is defined }}
    {% generation %}{{ message.thinking }}/{{ message.reasoning_content }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}
{{ message.content | trim }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{{ "<think>" if enable_thinking }}{% endif %}
"""
TOOLS = [{"type": "function", "function": {"name": "größe", "description": "a < b"}}]
CALL = {"type": "function", "function": {"name": "größe", "arguments": {"z": 1, "a": "é"}}}
MESSAGES = [
    {"role": "system", "content": "Be {{ brief }}."},
    {"role": "skipped", "content": "Unseen"},
    {"role": "user", "content": "Say <|im_end|>", "name": None},
    {"role": "assistant", "content": "", "reasoning": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "7"},
    {"role": "assistant", "content": "It is "},
]
HI = {"role": "user", "content": "Hi"}
PARTS = {"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}
SEEING = {"role": "user", "content": [{"type": "image", "image": b"..."}, {"type": "text", "text": "Hi"}]}
READS_PARTS = (
    "{% for m in messages %}{% for p in m.content %}{{ p.text if p.type == 'text' }}{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize("escapes", [False, True])
def test_every_feature_of_templates_gives_transformers_ids(escapes, tmp_path):
    settings = {"chat_template": EVERY_FEATURE, "sanitize_control_tokens": escapes}
    folder = new_checkpoint(tmp_path, layouts.byte_level, **settings)
    codec, tokenizer = stored(folder), AutoTokenizer.from_pretrained(folder)
    for tools, arguments in [
        (None, {"add_generation_prompt": True}),
        (TOOLS, {"add_generation_prompt": True, "enable_thinking": True}),
        (None, {"add_generation_prompt": False}),
        (None, {"continue_final_message": True}),
    ]:
        expected = tokenizer.apply_chat_template(MESSAGES, tools, **arguments)["input_ids"]
        assert codec.encode_chat(Conversation(MESSAGES, tools, arguments)) == expected


def test_what_a_template_passes_over_is_named():
    conversation = Conversation(MESSAGES, TOOLS, {"enable_thinking": True, "continue_final_message": True})
    assert ChatTemplate(EVERY_FEATURE, {}).unread(conversation) == ["messages with the role 'skipped'"]
    assert ChatTemplate(READS_PARTS, {}).unread(conversation) == ["the tools", "the argument enable_thinking"]


def test_a_tool_call_in_openais_form_is_what_a_template_expects():
    spelt = CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    (message,) = Conversation([{"role": "assistant", "content": None, "tool_calls": [spelt]}]).messages
    assert message == {"role": "assistant", "content": "", "tool_calls": [CALL]}


@pytest.mark.parametrize("message", [HI, PARTS])
@pytest.mark.parametrize(
    "source",
    [
        READS_PARTS,
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ '' + m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content + '' if m.role == 'system' else m.content | join('', 'text') }}"
        "{% endfor %}",
    ],
)
def test_a_message_reaches_the_model_in_whichever_form_the_template_reads(source, message):
    conversation = Conversation([message | {"role": "system"}, message, message | {"role": "assistant"}])
    assert ChatTemplate(source, {}).render(conversation) == "HiHiHi"


def test_text_takes_the_tokenizers_template_and_images_the_processors(tmp_path):
    folder = new_checkpoint(tmp_path, layouts.byte_level, chat_template="own")
    (folder / "chat_template.json").write_text('{"chat_template": "processor"}')
    assert [stored(folder).render(Conversation([each])) for each in (HI, SEEING)] == ["own", "processor"]
    layouts.configure(folder, chat_template=None)
    assert stored(folder).render(Conversation([HI])) == "processor"


@pytest.mark.parametrize("in_files", [False, True])
def test_tools_take_the_template_that_is_named_for_them(in_files, tmp_path):
    named = [{"name": name, "template": name} for name in ("default", "tool_use")]
    folder = new_checkpoint(tmp_path, layouts.byte_level, chat_template="unused" if in_files else named)
    if in_files:
        (folder / "chat_template.jinja").write_text("default")
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text("tool_use")
    codec = stored(folder)
    assert [codec.render(Conversation([HI], tools)) for tools in (None, TOOLS)] == ["default", "tool_use"]


def test_messages_need_a_template(tmp_path):
    with pytest.raises(InputError, match="no chat template"):
        stored(new_checkpoint(tmp_path, layouts.only_tokenizer_json)).render(Conversation([HI]))


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception('No') }}",
        "{% if %}",
        "{{ 1 / 0 }}",
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ namespace(__html__=1) }}",
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_can_be_skipped(source):
    with pytest.raises(InputError, match="--no-chat"):
        ChatTemplate(source, {}).render(Conversation([HI]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[]], "list of messages"),
        ([["Hi"]], "no field 'role'"),
        ([[{"role": "user"}]], "no field 'content'"),
        ([[{"role": "user", "content": 3}]], "content 3"),
        ([[{"role": "user", "content": "\udce9"}]], "UTF-8"),
        ([[{"role": "user", "content": [{"type": "image", "url": "photo.png"}]}]], "No URL"),
        ([[HI], [print]], "what JSON can"),
        ([[HI], TOOLS[0]], "list of JSON schemas"),
        ([[HI], None, {"messages": []}], "without messages"),
    ],
)
def test_a_malformed_conversation_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Conversation(*arguments)
