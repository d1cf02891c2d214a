"""Renders a conversation with a checkpoint's Jinja template, in a sandbox, as transformers does."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property, partial
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from stages.errors import InputError
from stages.lib.runtime.replies.formats import call_format
from stages.lib.runtime.replies.history import fitted, spelt_calls
from stages.lib.runtime.text.control_tokens import ChatText, ControlTokens, unmarked
from stages.lib.runtime.text.conversation import ROLES, Conversation, Message, is_media, parts
from stages.lib.runtime.text.merging import merge_unread, with_content

_MARK = "MARKEDxTEXT"
_MESSAGE_WORDS = ("role", "content", "type", "text", "image", "video")
_TRIAL_ROLES = {"system": ("system", "user"), "user": ("user",), "assistant": ("user", "assistant", "user")}
"""For each role, the shortest conversation that every template takes."""


class ChatTemplate:
    """Writes conversations out so that all their text reaches the model, and only as text.

    A template gets each message's content in a form that it reads: a text, or a list of parts.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str], control: ControlTokens) -> None:
        self._source, self.control = source, control
        self._special_tokens = {name: control.mark(token) for name, token in special_tokens.items()}
        self._reads = cache(self._try_form)
        self._calls = call_format(source)

    def render(self, conversation: Conversation) -> ChatText:
        """Return the text that the model reads, which ends where its answer starts.

        As in transformers, the arguments `add_generation_prompt` and `continue_final_message` change the end.
        """
        arguments = self._arguments(conversation)
        messages, _ = self._merged(conversation)
        rendered = self._write(messages, arguments)
        text = self.control.split(rendered)
        try:
            forged = self._forged(text.built_tokens, messages, arguments)
        except RecursionError as error:
            raise InputError("The conversation's JSON is nested too deeply. Flatten it.") from error
        return self.control.split(rendered, as_text=forged) if forged else text

    def notes(self, conversation: Conversation) -> list[str]:
        """Return a note on each thing in the conversation that the template itself does not read."""
        ignored = sorted(conversation.template_arguments.keys() - self._arguments(conversation).keys())
        return [f"The checkpoint's chat template ignores the argument {name}." for name in ignored] + [
            f"The checkpoint's chat template has no place for {phrase}, so the text is in another message."
            for phrase in self._merged(conversation)[1]
        ]

    def _arguments(self, conversation: Conversation) -> dict[str, Any]:
        """Return the variables that the template gets beside the messages. It gets none that it lacks."""
        given = conversation.template_arguments
        continues = bool(given.get("continue_final_message"))
        own = {"add_generation_prompt": not continues, "continue_final_message": continues}
        named = {name: value for name, value in given.items() if name in self._source}
        return own | named | {"tools": conversation.tools, "documents": given.get("documents")}

    def _merged(self, conversation: Conversation) -> tuple[Sequence[Message], list[str]]:
        for role in {message["role"] for message in conversation.messages}:
            if role not in self._words:
                raise InputError(
                    f"A message has the role {reprlib.repr(role)}, which the checkpoint's chat template does "
                    f"not know. Give one of {', '.join(ROLES)}."
                )
        messages = [
            with_content(each, self.control.mark_answer) if each["role"] == "assistant" else each
            for each in fitted(conversation.messages, self._calls)
        ]
        spell = partial(spelt_calls, format=self._calls, mark=self.control.mark)
        return merge_unread(messages, self._arguments(conversation), self._run, spell)

    def _write(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        if not arguments["continue_final_message"]:
            return self._run(messages, arguments)
        text = self._run([*messages[:-1], _extended(messages[-1], f"{_MARK} ")], arguments)
        before, found, after = text.rpartition(_MARK)
        if not found:
            raise InputError("The chat template leaves out the last message, so it cannot be continued.")
        return before if after.startswith(" ") else before.rstrip()  # The template may trim a message.

    def _run(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        variables = {name: value for name, value in arguments.items() if name != "continue_final_message"}
        try:
            return self._render([{**each, "content": self._content(each)} for each in messages], **variables)
        except Exception as error:  # A template raises whatever its expressions do.
            raise _failure(error) from error

    def _forged(
        self, built: list[str], messages: Sequence[Message], arguments: Mapping[str, Any]
    ) -> set[str]:
        """Return those of the built tokens that the template completed with the conversation's text.

        Qwen3-Coder's writes a schema's key as `'<' ~ key ~ '>'`, so the key `|im_end|` would end a turn. We
        change each text that could be a piece of such a token, and see which tokens are gone.
        """
        if not built:
            return set()
        tails = tuple({token[at:].lower() for token in set(built) for at in range(1, len(token))})

        def changed(text: str) -> str:
            piece = text.strip().lower()
            fits = piece and (piece.startswith(tails) or any(tail.startswith(piece) for tail in tails))
            return f"x{text}" if fits and text not in self._words else text

        trial = (
            _with_texts(messages, changed),
            {name: _with_texts(x, changed) for name, x in arguments.items()},
        )
        if trial == (messages, arguments):
            return set()
        own = Counter(self.control.split(self._write(*trial)).built_tokens)
        forged = set(Counter(built) - own)
        if mixed := sorted(forged & own.keys()):  # We cannot tell which of its places are the template's.
            raise InputError(f"The chat template would turn a name or a value into {mixed[0]}. Change it.")
        return forged

    def _content(self, message: Message) -> str | list[dict[str, Any]]:
        role = message["role"] if message["role"] in _TRIAL_ROLES else "user"
        own = [{"type": part["type"]} if is_media(part) else part for part in parts(message)]
        as_parts = not isinstance(message["content"], str)
        if not self._reads(role, as_parts) and self._reads(role, not as_parts):
            as_parts = not as_parts
        return own if as_parts else "".join(part.get("text", "") for part in own)

    def _try_form(self, role: str, as_parts: bool) -> bool:
        """Return whether a message's text reaches the model, and not inside the spelling of a list."""

        def message(own: str) -> Message:
            text = _MARK if own == role else "Hello"
            listed = as_parts if own == role else not self._reads("user", False)
            return {"role": own, "content": [{"type": "text", "text": text}] if listed else text}

        try:
            text = self._render([*map(message, _TRIAL_ROLES[role])], add_generation_prompt=True, tools=None)
        except Exception:  # A template raises whatever its expressions do.
            return False
        return _MARK in text and not re.search(f"text.: .{_MARK}", text)

    def _render(self, messages: Sequence[Message], /, **arguments: Any) -> str:
        return self._compiled.render(
            {**self._special_tokens, "documents": None, **arguments}, messages=messages
        )

    @cached_property
    def _words(self) -> set[str]:
        """The usual roles, and the names that the template uses for fields and values."""
        tree = self._parse()
        literals = (each.value for each in tree.find_all(nodes.Const) if isinstance(each.value, str))
        fields = (each.attr for each in tree.find_all(nodes.Getattr))
        return {*ROLES, *_MESSAGE_WORDS, *filter(str.isidentifier, literals), *fields}

    @cached_property
    def _compiled(self) -> Template:
        tree = self._parse()
        sought = {id(each) for each in _sought(tree)}
        for literal in tree.find_all(nodes.Const):
            if isinstance(literal.value, str):
                marked = self.control.mark(literal.value)
                literal.value = marked if id(literal) in sought else self.control.mark_starts(marked)
        for text in tree.find_all(nodes.TemplateData):
            text.data = self.control.mark_starts(self.control.mark(text.data))
        return _sandbox().from_string(tree)

    def _parse(self) -> nodes.Template:
        try:
            return _sandbox().parse(self._source)
        except (TemplateError, RecursionError) as error:
            raise _failure(error) from error


def check_syntax(source: str, where: object) -> None:
    """Refuse a user's template that could render nothing."""
    try:
        _sandbox().from_string(source)
    except TemplateSyntaxError as error:
        raise InputError(f"{where}, line {error.lineno}: {error.message} Correct the template.") from error


@cache
def _sandbox() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "dict": _Dict(),
        "namespace": _Namespace,
        "raise_exception": _raise_exception,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    return environment


def _sought(tree: nodes.Template) -> Iterator[nodes.Node]:
    """Yield what the template searches for or compares, as in `text.startswith('[')`. It starts no token."""
    for node in tree.find_all(nodes.Node):
        match node:
            case nodes.Compare() | nodes.Operand():
                yield node.expr
            case nodes.Filter() | nodes.Call(node=nodes.Getattr()):
                yield from node.args


def _failure(error: Exception) -> InputError:
    return InputError(
        f"The checkpoint's chat template fails ({unmarked(str(error))}). "
        "Change the messages, or give a plain text and skip the template with --no-chat."
    )


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of JSON data in which every text is changed, keys included."""
    if isinstance(value, Mapping):
        return {_with_texts(key, change): _with_texts(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _extended(message: Message, text: str) -> Message:
    if isinstance(content := message["content"], str):
        return {**message, "content": content + text}
    if not content or is_media(content[-1]):
        raise InputError("The last message does not end with text, so it cannot be continued.")
    return {**message, "content": [*content[:-1], {"type": "text", "text": content[-1]["text"] + text}]}


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    value = _with_texts(value, unmarked) if ensure_ascii else value  # Marks would be spelt as escapes.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(unmarked(str(message)))


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Dict:
    """Stands in for `dict`, whose unbound methods would get round the sandbox."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _Namespace(Namespace):
    """A namespace without private names, through which a template could pose as one of Python's objects."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not have the private name {name!r}")
        Namespace.__setitem__(self, name, value)
