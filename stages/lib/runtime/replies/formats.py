"""Describes how each family of models writes its reasoning and its tool calls.

A description is the text that the model writes, with capitals for what varies. The parser and the grammar
both follow it. A format is recognised by its `signs`, all of which occur in the chat template.
"""

from dataclasses import astuple, dataclass, replace


@dataclass(frozen=True)
class Json:
    """Arguments are a JSON object."""

    quote: str | None = None
    """A dialect has this on both sides of a string that needs no escapes. Its keys are bare and sorted."""


@dataclass(frozen=True)
class Tags:
    """Each argument stands between tags. A string has no quotes, so only the schema tells "1" from 1."""

    start: str
    """This holds KEY. It may hold IS_STRING, which is `true` or `false`."""
    end: str
    padding: str = ""
    """What stands on both sides of the value, and is no part of it."""
    after: str = "\n"


@dataclass(frozen=True)
class CallFormat:
    signs: tuple[str, ...]
    call: str
    """One call, with NAME and ARGUMENTS."""
    arguments: Json | Tags = Json()
    opening: str = ""
    """This comes before a reply's first call, and `closing` after its last."""
    closing: str = ""
    separator: str | None = ""
    """What stands between two calls. None means that a turn holds only one."""
    other_openings: tuple[str, ...] = ()
    other_heads: tuple[str, ...] = ()
    """Regular expressions with NAME, for what else a model may write before the arguments."""
    follows_text: bool = True
    """Whether a call may come straight after some of the answer's text."""
    id_length: int | None = None
    """The template may demand that a call's id has just so many letters and digits."""

    @property
    def head(self) -> str:
        return self.call.partition("ARGUMENTS")[0]

    @property
    def tail(self) -> str:
        return self.call.partition("ARGUMENTS")[2]

    @property
    def is_object(self) -> bool:
        """Whether a call is one JSON object, name and all. Models write its keys in any order."""
        return self.call.startswith("{")

    @property
    def markers(self) -> str:
        """A text that spells every marker of the format."""
        own = (self.opening, self.call, self.closing, *self.other_openings, *self.other_heads)
        return spelling(*own, *filter(None, astuple(self.arguments)))


@dataclass(frozen=True)
class ReasoningFormat:
    signs: tuple[str, ...]
    opening: str
    closing: str
    resumption: str = ""
    """What the model writes after `closing`, before its answer or its calls."""
    answer: str = ""
    """What opens every answer, in a format of channels. There, reasoning may come at any point."""
    skipped: tuple[str, ...] = ()
    """Regular expressions for the other markers around an answer."""

    @property
    def markers(self) -> str:
        return spelling(self.opening, self.closing, *self.skipped)


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_QWEN = CallFormat(
    signs=("<tool_call>", '"arguments":'),
    opening="<tool_call>\n",
    call=_OBJECT,
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
_GLM = CallFormat(
    signs=("<tool_call>", "<arg_key>"),
    call="<tool_call>NAME\nARGUMENTS</tool_call>",
    arguments=Tags("<arg_key>KEY</arg_key>\n<arg_value>", "</arg_value>"),
    separator="\n",
)
_DEEPSEEK = CallFormat(
    signs=("<｜tool▁call▁begin｜>",),
    opening="<｜tool▁calls▁begin｜>",
    call="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)


def _dsml(block: str) -> CallFormat:
    return CallFormat(
        signs=("｜DSML｜", f"{block}>"),
        opening=f"<｜DSML｜{block}>\n",
        call='<｜DSML｜invoke name="NAME">\nARGUMENTS</｜DSML｜invoke>',
        arguments=Tags('<｜DSML｜parameter name="KEY" string="IS_STRING">', "</｜DSML｜parameter>"),
        separator="\n",
        closing=f"\n</｜DSML｜{block}>",
    )


_CHANNEL = r"<\|channel\|>\w+"
_CONTENT_TYPE = r"\s*(?:<\|constrain\|>)?\s*\w*\s*<\|message\|>"

CALL_FORMATS = {
    "qwen3.5": replace(
        _QWEN,
        signs=("<tool_call>", "<function=", "<parameter="),
        call="<function=NAME>\nARGUMENTS</function>",
        arguments=Tags("<parameter=KEY>", "</parameter>", padding="\n"),
    ),
    "glm4.7": replace(
        _GLM,
        signs=("<tool_call>", "</arg_key><arg_value>"),
        call="<tool_call>NAMEARGUMENTS</tool_call>",
        arguments=Tags("<arg_key>KEY</arg_key><arg_value>", "</arg_value>", after=""),
        separator="",
    ),
    "glm4.5": _GLM,
    "qwen": _QWEN,
    "granite3": CallFormat(
        signs=("<|start_of_role|>", "<|tool_call|>"),
        opening="<|tool_call|>[",
        other_openings=("<tool_call>[",),  # The small models write this, whatever they are told.
        call=_OBJECT,
        separator=", ",
        closing="]",
    ),
    "llama3": CallFormat(
        signs=("ipython", '"parameters":'),
        other_openings=("<|python_tag|>",),
        call='{"name": "NAME", "parameters": ARGUMENTS}',
        separator=None,
        follows_text=False,
    ),
    "mistral": CallFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"),
        call="[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
        other_heads=(r"\[TOOL_CALLS\]NAME\[CALL_ID\]\w*\[ARGS\]",),
        id_length=9,
    ),
    "mistral-nemo": CallFormat(
        signs=("[TOOL_CALLS]",),
        opening="[TOOL_CALLS][",
        call=_OBJECT,
        separator=", ",
        closing="]",
        id_length=9,
    ),
    "gpt-oss": CallFormat(
        signs=("<|channel|>", "<|call|>"),
        call="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        other_heads=(
            rf"{_CHANNEL} to=functions\.NAME(?:{_CHANNEL})?{_CONTENT_TYPE}",
            rf"to=functions\.NAME\s*{_CHANNEL}{_CONTENT_TYPE}",
        ),
        separator=None,
        follows_text=False,
    ),
    "gemma4": CallFormat(
        signs=("<|tool_call>",), call="<|tool_call>call:NAMEARGUMENTS<tool_call|>", arguments=Json('<|"|>')
    ),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-r1": replace(
        _DEEPSEEK,
        signs=(*_DEEPSEEK.signs, "```json"),
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
        separator="\n",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "bare": CallFormat(signs=(), call=_OBJECT, separator="\n", follows_text=False),
}
"""The first that fits a template is its format. The last is for a model that was taught none of them."""

REASONING_FORMATS = (
    ReasoningFormat(
        signs=("<|channel|>", "analysis"),
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        resumption="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        skipped=(rf"<\|channel\|>(?:final|commentary){_CONTENT_TYPE}", r"<\|start\|>assistant", r"<\|end\|>"),
    ),
    ReasoningFormat(("<|channel>", "<channel|>"), "<|channel>thought\n", "<channel|>"),  # Gemma 4
    ReasoningFormat(("[/THINK]",), "[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat(("Here is my thought process:",), "Here is my thought process:", "Here is my response:"),
    ReasoningFormat(("</think>", "<response>"), "<think>", "</think>", skipped=("<response>", "</response>")),
    ReasoningFormat(("</think>",), "<think>", "</think>"),
)


def call_format(template: str) -> CallFormat:
    """Return the format that a chat template teaches."""
    return next(each for each in CALL_FORMATS.values() if _has_all(template, each.signs))


def reasoning_format(template: str) -> ReasoningFormat | None:
    return next((each for each in REASONING_FORMATS if _has_all(template, each.signs)), None)


def marker(text: str) -> str:
    """Return the tag that a text starts with, such as `<tool_call>`. A text with no whole tag is its own."""
    ends = [at + 1 for bracket in ">]" if (at := text.find(bracket)) >= 0]
    return text[: min(ends, default=len(text))]


def spelling(*patterns: str) -> str:
    """Return the texts and regular expressions as one text, in which their markers can be found."""
    return " ".join(patterns).replace("\\", "") + " "


def _has_all(template: str, signs: tuple[str, ...]) -> bool:
    unescaped = template.replace('\\"', '"')
    return all(sign in unescaped for sign in signs)
