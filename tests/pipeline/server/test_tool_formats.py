"""Each family's replies reach a client, Python and `chat` as reasoning, text and calls."""

import io
import json
import sys

import jsonschema
import openai
import pytest

import pipeline
from stages.errors import InputError
from stages.lib.runtime.replies.pieces import ToolCall
from stages.lib.runtime.sampling.sampler import Sampler
from stages.lib.runtime.text.codec import TextCodec
from tests.pipeline.server.qwen import TEMPLATES, TOOLS
from tests.pipeline.server.running import in_thread
from tests.support.reply_formats import FAMILIES, QUESTION, answer, write_codec, written

OSLO = ToolCall("weather", {"city": "Oslo", "days": 2})
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'
XML = "<tool_call>\n<function=weather>\n{}</function>\n</tool_call>"
OSLO_XML = XML.format("<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n")


@pytest.fixture
def program(served, request):
    return served(getattr(request, "param", "json"))[0]


@pytest.fixture
def server(served, program):
    return served("json")[1] if program is served("json")[0] else served("xml")[1]


@pytest.fixture
def become(program, tmp_path, monkeypatch):
    """`become(template, markers)` gives the program that template, with those markers as special tokens."""

    def install(template, markers=()):
        monkeypatch.setattr(program, "codec", write_codec(tmp_path, template, markers))
        return program.codec

    return install


def ask(server, messages=(QUESTION,), **fields):
    """Return the message, which must be the same whole and streamed."""
    asked = {"model": "tiny", "messages": messages, "temperature": 0, **fields}
    whole = server.client.chat.completions.create(**asked).choices[0]
    chunks = [chunk.choices[0] for chunk in server.client.chat.completions.create(**asked, stream=True)]
    deltas, calls = [chunk.delta for chunk in chunks], {}
    for call in (call for delta in deltas for call in delta.tool_calls or ()):
        calls.setdefault(call.index, [call.function.name, ""])[1] += call.function.arguments or ""
    assert [*calls.values()] == [
        [c.function.name, c.function.arguments] for c in whole.message.tool_calls or ()
    ]
    assert "".join(delta.content or "" for delta in deltas) == (whole.message.content or "")
    assert chunks[-1].finish_reason == whole.finish_reason == ("tool_calls" if calls else "stop")
    return whole.message


def calls_of(message):
    return [ToolCall(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_completes_a_tool_loop_with_markers_that_are_special_tokens(server, script, become, name):
    family = FAMILIES[name]
    codec = become(family.template, family.markers)
    call, done = written(codec, answer(OSLO)), written(codec, answer(content="Dry."))
    script(lambda prompt: done if "No rain" in prompt else call)
    message = ask(server, tools=TOOLS)
    assert (message.content, calls_of(message)) == (None, [OSLO])
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "No rain"}
    assert ask(server, [QUESTION, message, result], tools=TOOLS).content == "Dry."


def test_a_model_with_no_form_of_call_still_chats(server, script, become):
    become("{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}")
    prompts = script("Hello.")
    assert ask(server, tools=TOOLS[1:]).content == "Hello."
    assert '"now"' in prompts[0]


def test_the_channels_of_gpt_oss_come_apart(program, server, script, become):
    codec = become(FAMILIES["gpt-oss"].template, FAMILIES["gpt-oss"].markers)
    script(text := written(codec, meant := answer(content="Hello!", reasoning="User greets.")))
    message = ask(server)
    assert (message.reasoning_content, message.content) == ("User greets.", "Hello!")
    (output,) = program.generate("Hi").outputs
    assert (output.text, output.message) == (text, meant)


@pytest.mark.parametrize(("stop", "text"), [("<|im_start|>b", "a"), ("<|im_end|>\n", "abc")])
def test_a_stop_string_sees_special_tokens_but_the_last_is_no_text(server, script, stop, text):
    script("a<|im_start|>bc")
    assert ask(server, stop=stop).content == text


@pytest.mark.parametrize(
    ("program", "text", "content", "count"),
    [
        pytest.param("xml", f"Hm.\n{OSLO_XML}", None, 1, id="before the end of the reasoning"),
        pytest.param(
            "xml", "</think>" + OSLO_XML.replace("</parameter>\n", ""), None, 1, id="no end of a value"
        ),
        pytest.param("json", CALL.replace("arguments", "parameters"), None, 1, id="parameters"),
        pytest.param("xml", "</think>" + OSLO_XML.removeprefix("<tool_call>"), None, 1, id="no opening"),
        pytest.param("json", CALL.removesuffix("</tool_call>") * 2, None, 2, id="no closing"),
        pytest.param("json", (bad := CALL.replace('"Oslo"', "Oslo")) + CALL, bad, 1, id="after a bad one"),
    ],
    indirect=["program"],
)
def test_a_call_with_a_slip_is_returned_whole(server, script, text, content, count):
    script(text)
    message = ask(server, tools=TOOLS)
    assert (message.content, calls_of(message)) == (content, [OSLO] * count)


def test_a_long_calls_arguments_stream(server, script):
    script(CALL.replace("Oslo", "Oslo " * 30))
    stream = server.client.chat.completions.create(
        model="tiny", messages=[QUESTION], tools=TOOLS, stream=True
    )
    parts = [call.function.arguments for chunk in stream for call in chunk.choices[0].delta.tool_calls or ()]
    assert len(parts) > 40 and json.loads("".join(parts))["city"] == "Oslo " * 30


def test_later_instructions_are_merged_for_a_template_that_refuses_them(server, script, become):
    check = "{% if 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('No.') }}{% endif %}"
    become(check + TEMPLATES["xml"])
    prompts = script("</think>Yes.")
    turns = [
        ("system", "A"),
        ("system", "B"),
        ("user", "C"),
        ("assistant", "D"),
        ("developer", "E"),
        ("user", "F"),
    ]
    assert ask(server, [{"role": role, "content": text} for role, text in turns]).content == "Yes."
    assert "system\nA\n\nB<|im_end|>" in prompts[0] and "user\nE\n\nF<|im_end|>" in prompts[0]


def offering(strict, **properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    return [{"type": "function", "function": {"name": "book", "strict": strict, "parameters": schema}}]


@pytest.mark.parametrize("program", ["xml"], indirect=True)
def test_a_strict_tool_with_a_date_a_pattern_and_a_length_works_without_quotes(server):
    rules = {
        "day": {"format": "date"},
        "code": {"pattern": "^[A-Z]{2}$"},
        "word": {"minLength": 2, "maxLength": 2},
    }
    tools = offering(True, **{key: {"type": "string", **rule} for key, rule in rules.items()})
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    (call,) = calls_of(ask(server, tools=tools, **fields))
    jsonschema.validate(
        call.arguments, tools[0]["function"]["parameters"], format_checker=jsonschema.FormatChecker()
    )


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(server):
    short = {"type": "string", "maxLength": 2}
    properties = {
        "a": short | {"pattern": "^(?!x)"},
        "b": {"oneOf": [short, short | {"maxLength": 1}]},
        "c": {"type": "object", "propertyNames": short, "additionalProperties": False},
        "d": short | {"format": "colour"},
    }
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    (call,) = calls_of(ask(server, tools=offering(False, **properties), **fields))
    assert [*call.arguments] == [*properties] and all(len(value) <= 2 for value in call.arguments.values())
    with pytest.raises(openai.BadRequestError, match=r"tool book .*propertyNames"):
        ask(server, tools=offering(True, c=properties["c"]))


@pytest.mark.slow
def test_a_users_template_replaces_the_checkpoints_and_chat_runs_a_loop_in_its_format(
    build, checkpoint, cli, tmp_path, monkeypatch
):
    (file := tmp_path / "own.jinja").write_text(FAMILIES["glm4.7"].template, "utf-8-sig")
    settings = "ctx_len=256", "full_batch_size=2", "speculation.method=lookup", "until=compile"
    settings = f"model={checkpoint('json')}", f"model.chat_template={file}", *settings
    codec = TextCodec(build(*settings).step("load").path)
    replies = [written(codec, answer(OSLO, ToolCall("now", {}), content="Wait.", reasoning="Hm.")), "Dry."]

    def choose(sampler, logits):
        return tokens.pop(0)

    tokens = [token for text in replies for token in codec.encode(f"{text}<|im_end|>")]
    monkeypatch.setattr(Sampler, "choose", choose)
    monkeypatch.setattr(
        sys, "stdin", io.StringIO(f"Rain?\n/tool No\n/tool Noon\n/save {tmp_path}/saved.json\n")
    )
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    ran = cli("chat", *settings, "--tools", tools)
    assert ran.stdout.endswith('Wait.\nweather({"city": "Oslo", "days": 2})\nnow({})\nDry.\n')
    assert "Hm." in ran.stderr
    _, asking, *results, _ = json.loads((tmp_path / "saved.json").read_text())["messages"]
    assert [call["id"] for call in asking["tool_calls"]] == [each["tool_call_id"] for each in results]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "is no file"),
        ("", "has no template"),
        ("{}", "has no template"),
        ("{{ messages }}\n{% if", "line 2"),
    ],
)
def test_a_bad_template_is_refused_before_the_build(build, checkpoint, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "own.jinja").write_text(text)
    with pytest.raises(InputError, match=cause):
        build(f"model={checkpoint('json')}", f"model.chat_template={tmp_path}/own.jinja")


@pytest.mark.exhaustive
def test_the_real_granite_completes_a_tool_loop(build):
    built = build("model=granite_moe_1b", "precision=int8", "ctx_len=1024", "until=compile")
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {
        "name": "get_temperature",
        "description": "Get the current temperature in a city.",
        "parameters": city,
    }
    question = {"role": "user", "content": "What is the temperature in Oslo?"}
    wanted = [ToolCall("get_temperature", {"city": "Oslo"})]
    with pipeline.load_program(built.programs["lang_qpc_path"]) as program, in_thread(program) as server:
        for strict in (False, True):
            tools = [{"type": "function", "function": function | ({"strict": True} if strict else {})}]
            message = ask(server, [question], tools=tools, max_tokens=80)
            assert calls_of(message) == wanted, message
            result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": '{"celsius": 17}'}
            final = ask(server, [question, message, result], tools=tools, max_tokens=80)
            assert "17" in final.content and not final.tool_calls, final
        (call,) = program.generate(question, tools=tools, max_new_tokens=80).outputs[0].message["tool_calls"]
        assert [ToolCall(**call["function"])] == wanted
