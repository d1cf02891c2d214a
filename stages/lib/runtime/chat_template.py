"""Renders a conversation with a checkpoint's Jinja template, in a sandbox, as transformers does."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from stages.errors import InputError
from stages.lib.runtime.conversation import Conversation, Message, is_image, parts

_MARK = "MARKEDxTEXT"
_TRIAL_ROLES = {"system": ("system", "user"), "user": ("user",), "assistant": ("user", "assistant", "user")}
"""For each role, the shortest conversation that every template takes."""


class ChatTemplate:
    """A template gets each message's content in a form that it reads: a text, or a list of parts."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens
        self._reads = cache(self._try_form)

    def render(self, conversation: Conversation) -> str:
        """Return the text that the model reads, which ends where its answer starts.

        As in transformers, the arguments `add_generation_prompt` and `continue_final_message` change the end.
        """
        messages, arguments = self.messages(conversation), self.arguments(conversation)
        if continues := arguments.pop("continue_final_message"):
            messages[-1] = _extended(messages[-1], f"{_MARK} ")
        try:
            text = self._render(messages, **arguments)
        except Exception as error:  # A template raises whatever its expressions do.
            raise InputError(
                f"The checkpoint's chat template fails ({error}). "
                "Change the messages, or give a plain text and skip the template with --no-chat."
            ) from error
        if not continues:
            return text
        before, found, after = text.rpartition(_MARK)
        if not found:
            raise InputError("The chat template leaves out the last message, so it cannot be continued.")
        return before if after.startswith(" ") else before.rstrip()  # The template may trim a message.

    def unread(self, conversation: Conversation) -> list[str]:
        """Return a phrase for each thing in the conversation that the template passes over in silence."""
        messages, given = conversation.messages, conversation.template_arguments
        unread = ["the tools"] if conversation.tools and "tools" not in self._source else []
        unread += [
            f"the argument {name}" for name in sorted(given.keys() - self.arguments(conversation).keys())
        ]
        for role in sorted({message["role"] for message in messages} - {"user", "assistant"}):
            marked = [{**each, "content": _MARK} if each["role"] == role else each for each in messages]
            with suppress(InputError):
                if _MARK not in self.render(Conversation(marked, conversation.tools)):
                    unread.append(f"messages with the role {role!r}")
        return unread

    def arguments(self, conversation: Conversation) -> dict[str, Any]:
        """Return the variables that the template gets beside the messages. It gets none that it lacks."""
        given = conversation.template_arguments
        continues = bool(given.get("continue_final_message"))
        own = {"add_generation_prompt": not continues, "continue_final_message": continues}
        named = {name: value for name, value in given.items() if name in self._source}
        return own | named | {"tools": conversation.tools}

    def messages(self, conversation: Conversation) -> list[Message]:
        """Return the messages as the template gets them, in which an image is only a mark."""
        return [{**message, "content": self._content(message)} for message in conversation.messages]

    def _content(self, message: Message) -> str | list[dict[str, Any]]:
        role = message["role"] if message["role"] in _TRIAL_ROLES else "user"
        own = [{"type": "image"} if is_image(part) else part for part in parts(message)]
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
    def _compiled(self) -> Template:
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
        return environment.from_string(self._source)


def _extended(message: Message, text: str) -> Message:
    if isinstance(content := message["content"], str):
        return {**message, "content": content + text}
    if not content or is_image(content[-1]):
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
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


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
