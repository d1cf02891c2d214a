"""A small chat template for each family's format of reply, and a tokenizer that has its markers."""

import json
import re
from dataclasses import dataclass
from itertools import groupby

from stages.lib.models.facts import TOKENIZER_FOLDER
from stages.lib.models.miniatures.tokenizer import SPECIAL_IDS, _tokenizer
from stages.lib.models.text_facts import VOCABULARY_FILE, TextFacts
from stages.lib.runtime.replies.expected import ExpectedReply
from stages.lib.runtime.replies.pieces import Arguments, BrokenCall, CallStart, Reasoning, ToolCall
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.conversation import Conversation

END, END_ID = "<|im_end|>", SPECIAL_IDS["im_end"]
QUESTION = {"role": "user", "content": "Weather?"}


@dataclass(frozen=True)
class Family:
    """The Jinja for one call, of `name` and `arguments`, and the text around it."""

    call: str
    before: str = ""
    between: str | None = ""
    after: str = ""
    thought: str = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
    content: str = "{{ m.content }}"
    macros: str = ""
    speaks_first: bool = True

    @property
    def template(self):
        return (
            self.macros + "{% if tools %}<|im_start|>{{ tools | map(attribute='function.name') | join(',') }}"
            "<|im_end|>{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}:"
            "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
            f"{{% if m.reasoning_content %}}{self.thought}{{% endif %}}"
            f"{{% if m.content %}}{self.content}{{% endif %}}"
            "{% for each in m.tool_calls %}"
            "{% set name, arguments = each.function.name, each.function.arguments %}"
            f"{{{{ {self.before!r} if loop.first else {self.between or ''!r} }}}}{self.call}"
            f"{{{{ {self.after!r} if loop.last }}}}{{% endfor %}}{{% endif %}}<|im_end|>{{% endfor %}}"
            "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
        )

    @property
    def markers(self):
        """Those that the family's own tokenizers have as tokens."""
        tags = r"</?(?:think|tool_call|arg_\w+)>|<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]+\]|<｜tool[^>]+>|｜DSML｜"
        return sorted(set(re.findall(tags, self.template)) - {END})


def _each(entry):
    return "{% for key, x in arguments.items() %}" + entry + "{% endfor %}"


def _dsml(block):
    flag = "{{ 'true' if x is string else 'false' }}"
    entry = f'<｜DSML｜parameter name="{{{{ key }}}}" string="{flag}">{_RAW}</｜DSML｜parameter>\n'
    call = f'<｜DSML｜invoke name="{{{{ name }}}}">\n{_each(entry)}</｜DSML｜invoke>'
    return Family(call, f"\n\n<｜DSML｜{block}>\n", "\n", f"\n</｜DSML｜{block}>")


_JSON, _RAW = "{{ arguments | tojson }}", "{{ x if x is string else x | tojson }}"
_OBJECT = '{"name": "{{ name }}", "arguments": ' + _JSON + "}"
_GEMMA = """\
{% macro show(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ '{' }}
{%- for key, each in x | dictsort %}{{ key }}:{{ show(each) }}{{ ',' if not loop.last }}{% endfor %}}
{%- elif x is sequence %}[{% for each in x %}{{ show(each) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ x | tojson }}{% endif %}{% endmacro %}"""
_NINE = "{{ raise_exception('Ids have 9 characters.') if each.id | length != 9 }}"
_DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}
FAMILIES = {
    "qwen": Family(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n"),
    "qwen3.5": Family(
        "<tool_call>\n<function={{ name }}>\n"
        + _each("<parameter={{ key }}>\n" + _RAW + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "granite3": Family(_OBJECT, "<|tool_call|>[", ", ", "]", macros="{# <|start_of_role|> #}"),
    "llama3": Family(
        _OBJECT.replace('"arguments"', '"parameters"'),
        between=None,
        thought="",
        macros="{# ipython #}",
        speaks_first=False,
    ),
    "mistral-nemo": Family(_OBJECT + _NINE, "[TOOL_CALLS][", ", ", "]", thought=""),
    "mistral": Family(
        "[TOOL_CALLS]{{ name }}[ARGS]" + _JSON + _NINE, thought="[THINK]{{ m.reasoning_content }}[/THINK]"
    ),
    "gpt-oss": Family(
        "<|channel|>commentary to=functions.{{ name }} <|constrain|>json<|message|>" + _JSON,
        between=None,
        thought="<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant",
        content="<|channel|>final<|message|>{{ m.content }}",
        macros="{# <|call|> #}",
        speaks_first=False,
    ),
    "gemma4": Family(
        "<|tool_call>call:{{ name }}{{ show(arguments) }}<tool_call|>",
        thought="<|channel>thought\n{{ m.reasoning_content }}<channel|>",
        macros=_GEMMA,
    ),
    "glm4.5": Family(
        "<tool_call>{{ name }}\n"
        + _each("<arg_key>{{ key }}</arg_key>\n<arg_value>" + _RAW + "</arg_value>\n")
        + "</tool_call>",
        between="\n",
    ),
    "glm4.7": Family(
        "<tool_call>{{ name }}"
        + _each("<arg_key>{{ key }}</arg_key><arg_value>" + _RAW + "</arg_value>")
        + "</tool_call>"
    ),
    "deepseek-r1": Family(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name }}\n```json\n"
        + _JSON
        + "\n```<｜tool▁call▁end｜>",
        between="\n",
        **_DEEPSEEK,
    ),
    "deepseek-v3.1": Family(
        "<｜tool▁call▁begin｜>{{ name }}<｜tool▁sep｜>" + _JSON + "<｜tool▁call▁end｜>", **_DEEPSEEK
    ),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "bare": Family(_OBJECT, between="\n", thought="", speaks_first=False),
}


def write_codec(folder, template, markers=(), **facts):
    """Return the codec of a byte-level tokenizer in which the markers are special tokens."""
    (files := folder / TOKENIZER_FOLDER).mkdir()
    tokenizer = _tokenizer({f"<|{name}|>": at for name, at in SPECIAL_IDS.items()})
    tokenizer.add_special_tokens([*markers])
    tokenizer.save(str(files / VOCABULARY_FILE))
    TextFacts(templates={"default": template}, **facts).write(files)
    return TextCodec(folder)


def expected_reply(codec, tools, options=None, ending=""):
    """Return the reply to a question, whose prompt has this further ending."""
    asked = Conversation([QUESTION], tools)
    return ExpectedReply(codec, asked, codec.render(asked) + ending, options)


def answer(*calls, content="", reasoning=""):
    described = [{"id": f"call_{at}", "type": "function", "function": vars(x)} for at, x in enumerate(calls)]
    more = {"reasoning_content": reasoning, "tool_calls": described}
    return {"role": "assistant", "content": content} | {name: x for name, x in more.items() if x}


def written(codec, message):
    """Return what a model writes for a message, according to its template."""
    prompt = codec.render(Conversation([QUESTION]))
    whole = codec.render(Conversation([QUESTION, message], None, {"add_generation_prompt": False}))
    return whole.removeprefix(prompt).removesuffix(END)


def pieces_of(reply, texts, cut=False):
    parser = reply.parser()
    return [*(piece for text in texts for piece in parser.push(text)), *parser.finish(cut=cut)]


def joined(pieces):
    """Return the reasoning, content and whole calls. What was streamed of each call must agree with it."""
    whole, name, arguments = [], None, ""
    for piece in pieces:
        if isinstance(piece, CallStart):
            assert name is None
            name, arguments = piece.name, ""
        elif isinstance(piece, Arguments):
            arguments += piece.text
        else:
            assert (name is not None) == isinstance(piece, ToolCall | BrokenCall)
            if isinstance(piece, ToolCall):
                assert piece == ToolCall(name, json.loads(arguments))
            whole.append(piece.text if isinstance(piece, BrokenCall) else piece)
            name = None
    runs = []
    for kind, group in groupby(whole, type):
        run = list(group)
        if kind is Reasoning:
            runs.append(Reasoning("".join(piece.text for piece in run)))
        else:
            runs += ["".join(run)] if kind is str else run
    return runs


def read_anywhere(reply, text, cut=False):
    """Return what the text reads as, which must be the same whole and a character at a time."""
    whole = joined(pieces_of(reply, [text], cut))
    assert joined(pieces_of(reply, text, cut)) == whole
    return whole
