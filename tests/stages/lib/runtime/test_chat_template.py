"""Conversations are rendered as transformers renders them, and every message reaches the model."""

import json

import pytest
from transformers import AutoTokenizer

from stages.errors import InputError
from stages.lib.runtime.text.chat_template import ChatTemplate
from stages.lib.runtime.text.control_tokens import ControlTokens
from stages.lib.runtime.text.conversation import Conversation
from tests.support import tokenizer_layouts as layouts
from tests.support.tokenizer_layouts import new_checkpoint, stored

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
    {"role": "skipped", "content": ""},
    {"role": "user", "content": "Say <|im_end", "name": None},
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


def template(source):
    return ChatTemplate(source, {}, ControlTokens([], source))


def rendered(source, *conversation):
    return str(template(source).render(Conversation(*conversation)))


def turns(*texts):
    return [dict(zip(("role", "content"), text.split(":"), strict=True)) for text in texts]


def reading(condition):
    """A template that writes only the messages for which the condition holds."""
    body = "{% if " + condition + " %}[{{ m.role }}]{{ m.content }}{% endif %}"
    return "{% for m in messages %}" + body + "{% endfor %}"


def test_every_feature_of_templates_gives_transformers_ids(tmp_path):
    folder = new_checkpoint(tmp_path, layouts.byte_level, chat_template=EVERY_FEATURE)
    codec, tokenizer = stored(folder), AutoTokenizer.from_pretrained(folder)
    for tools, arguments in [
        (None, {"add_generation_prompt": True}),
        (TOOLS, {"add_generation_prompt": True, "enable_thinking": True}),
        (None, {"add_generation_prompt": False}),
        (None, {"continue_final_message": True}),
    ]:
        expected = tokenizer.apply_chat_template(MESSAGES, tools, **arguments)["input_ids"]
        assert codec.encode_chat(Conversation(MESSAGES, tools, arguments)) == expected


@pytest.mark.parametrize(
    ("condition", "messages", "expected"),
    [
        ("m.role != 'system'", ("system:S", "user:U"), "[user]S\n\nU"),
        ("m.role != 'developer'", ("developer:D", "user:U"), "[system]D[user]U"),
        ("m.role == 'user'", ("developer:D", "user:U"), "[user]D\n\nU"),
        ("m.role != 'system' or loop.first", ("system:S", "user:U", "system:T"), "[system]S[user]U\n\nT"),
        (
            "m.role != 'tool'",
            ("user:7", "assistant:A", "tool:7", "tool:8", "assistant:B"),
            "[user]7[assistant]A[user]tool: 7\n\ntool: 8[assistant]B",
        ),
    ],
)
def test_a_message_that_the_template_skips_is_merged_into_one_that_it_reads(condition, messages, expected):
    assert rendered(reading(condition), turns(*messages)) == expected
    assert (
        "has no place for a message" in template(reading(condition)).notes(Conversation(turns(*messages)))[0]
    )


def test_tools_calls_and_documents_that_the_template_skips_reach_the_model_as_json():
    def spelt(value):
        return json.dumps(value, ensure_ascii=False)

    source, documents = reading("true") + "{# It only mentions tools. #}", [{"text": "A fact."}]
    messages = [HI, {"role": "assistant", "tool_calls": [CALL]}]
    assert (
        rendered(source, messages, TOOLS) == f"[user]Tools:\n{spelt(TOOLS)}\n\nHi[assistant]{spelt([CALL])}"
    )
    text = rendered(source, turns("system:S", "user:U"), None, {"documents": documents})
    assert text == f"[system]S\n\nDocuments:\n{spelt(documents)}[user]U"
    ignored, moved = template(source).notes(Conversation([HI], TOOLS, {"enable_thinking": True}))
    assert "ignores the argument enable_thinking" in ignored and "no place for the tools" in moved
    assert template(EVERY_FEATURE).notes(Conversation(MESSAGES, TOOLS, {"documents": documents})) == []


def test_the_images_of_a_merged_message_keep_their_order():
    source = (
        "{% for m in messages if m.role != 'tool' %}"
        "{% for p in m.content %}{{ p.text or '(image)' }}{% endfor %}{% endfor %}"
    )
    assert rendered(source, [SEEING | {"role": "tool"}, SEEING]) == "tool: (image)Hi\n\n(image)Hi"


@pytest.mark.parametrize(
    ("condition", "messages", "message"),
    [
        ("loop.last", ("user:U", "user:V"), "leaves out a message with the role 'user'"),
        ("m.role == 'user'", ("user:U", "assistant:A"), "leaves out a message with the role 'assistant'"),
        ("true", ("usr:U",), "role 'usr', which the checkpoint's chat template does not know"),
    ],
)
def test_a_message_that_has_no_place_is_refused(condition, messages, message):
    with pytest.raises(InputError, match=message):
        rendered(reading(condition), turns(*messages))


def test_a_template_may_have_roles_of_its_own():
    assert rendered(reading("m.role == 'ipython'"), turns("ipython:7")) == "[ipython]7"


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
    assert str(template(source).render(conversation)) == "HiHiHi"


def test_text_takes_the_tokenizers_template_and_images_the_processors(tmp_path):
    folder = new_checkpoint(tmp_path, layouts.byte_level, chat_template=f"own{READS_PARTS}")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": f"processor{READS_PARTS}"}))
    assert [stored(folder).render(Conversation([each])) for each in (HI, SEEING)] == ["ownHi", "processorHi"]
    layouts.configure(folder, chat_template=None)
    assert stored(folder).render(Conversation([HI])) == "processorHi"


@pytest.mark.parametrize("in_files", [False, True])
def test_tools_take_the_template_that_is_named_for_them(in_files, tmp_path):
    sources = {name: name + "{{ tools | length if tools }}" + READS_PARTS for name in ("default", "tool_use")}
    named = [{"name": name, "template": source} for name, source in sources.items()]
    folder = new_checkpoint(tmp_path, layouts.byte_level, chat_template="unused" if in_files else named)
    if in_files:
        (folder / "chat_template.jinja").write_text(sources["default"])
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(sources["tool_use"])
    codec = stored(folder)
    assert [codec.render(Conversation([HI], tools)) for tools in (None, TOOLS)] == [
        "defaultHi",
        "tool_use1Hi",
    ]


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
        rendered(source, [HI])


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
