"""Keeps a conversation's text from becoming control tokens, such as the one that ends a turn.

A chat template mixes its own text with the conversation's, and a tokenizer cannot tell the two apart. So we
put marks on the control tokens in the template's source before it runs, and only marked ones count
afterwards. That holds however the template trims, cuts or joins the conversation's text. The marks are halves
of surrogate pairs, which no valid text contains.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from tokenizers import AddedToken

from stages.errors import InputError

Replacement = tuple[str, str]
"""The mark of an image or a video in a prompt, and the text that a processor puts in its place."""
_START, _END = "\ud800", "\ud801"
"""These enclose a token that the template spells out."""
_BUILT = "\ud802"
"""This precedes what may become a token as the template runs, like the `<|` in `'<|' + role + '|>'`."""
_MARKS = re.compile(f"[{_START}{_END}{_BUILT}]")

# Tokenizers do not flag all their control tokens as special, and they also add ordinary words and HTML tags.
# So the others are told by their looks.
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_MARKER = re.compile(r"^<[|\uff5c]|tool|image|video|audio", re.IGNORECASE)
_ANSWER_MARKER = re.compile(r"think|thought|reason|call|arg_|tool.sep", re.IGNORECASE)


@dataclass(frozen=True)
class ChatText:
    """A rendered conversation, cut at the control tokens that its template wrote."""

    texts: list[str]
    """The text before each token, and the text after the last."""
    tokens: list[str]
    built_tokens: list[str]
    """Those of the tokens that the template put together from pieces."""

    def __str__(self) -> str:
        return "".join(text + token for text, token in zip(self.texts, [*self.tokens, ""], strict=True))


class ControlTokens:
    """The tokens that only one chat template may write."""

    def __init__(self, added: Iterable[AddedToken], source: str, declared: Collection[str] = ()) -> None:
        """`source` is the template's, and `declared` are the control tokens that the tokenizer lists."""
        own = [each for each in added if each.special or each.content in declared or _is_marker(each, source)]
        self.names = frozenset(each.content for each in own)
        self._source, self._pattern = source, _any_of(self.names)
        shown = (each.content for each in own if not each.special)  # An answer's text has no special token.
        self._in_answers = set(filter(_ANSWER_MARKER.search, shown))
        self._starts = {name[:end] for name in self.names for end in range(1, len(name))}
        self._longest = max(map(len, self.names), default=0)
        self._marked = re.compile(f"{_START}([^{_START}{_END}]+){_END}|{_BUILT}({self._pattern.pattern})")

    def occur_in(self, text: str) -> bool:
        return self._pattern.search(text) is not None

    def mark(self, literal: str) -> str:
        """Return a piece of the template's own text with its tokens marked."""
        return self._pattern.sub(lambda token: f"{_START}{token[0]}{_END}", literal)

    def mark_starts(self, literal: str) -> str:
        """Mark the start of a token that the literal leaves unfinished, at its end or at a placeholder."""

        def marked(piece: str) -> str:
            places = range(max(len(piece) - self._longest, 0), len(piece))
            at = next((at for at in places if piece[at:] in self._starts), None)
            return piece if at is None else f"{piece[:at]}{_BUILT}{piece[at:]}"

        return "".join(map(marked, re.split("(?=[{%])", literal)))

    def mark_answer(self, text: str) -> str:
        """Mark the tokens that enclose reasoning and calls in a model's earlier answer.

        The model wrote those itself, and templates look for them. None of them starts or ends a turn.
        """

        def marked(match: re.Match[str]) -> str:
            if (token := match[0]) not in self._in_answers:
                return token
            return self.mark(token) if token in self._source else _BUILT + token

        return self._pattern.sub(marked, text)

    def split(self, rendered: str, as_text: Collection[str] = ()) -> ChatText:
        """Cut a template's output at the marked tokens, except for built ones that are in `as_text`."""
        texts, tokens, built_tokens, start = [], [], [], 0
        for match in self._marked.finditer(rendered):
            spelt, built = match.groups()
            if (token := spelt or built) in self.names and built not in as_text:
                texts.append(unmarked(rendered[start : match.start()]))
                tokens.append(token)
                built_tokens += [built] if built else []
                start = match.end()
        return ChatText([*texts, unmarked(rendered[start:])], tokens, built_tokens)

    def replace(self, chat: ChatText, replacements: Sequence[Replacement]) -> ChatText:
        """Make the replacements, where the template itself wrote their control tokens."""
        marked = str(ChatText(chat.texts, [*map(self.mark, chat.tokens)], []))
        return self.split(replaced(marked, [(self.mark(old), self.mark(new)) for old, new in replacements]))


def replaced(text: str, replacements: Sequence[Replacement]) -> str:
    """Return the text with the replacements made in turn, each at the next occurrence of its mark."""
    done = []
    for mark, new in replacements:
        before, found, text = text.partition(mark)
        if not found:
            raise InputError(
                f"The prompt lacks a {unmarked(mark)} for one of its images or videos. Give one for each. "
                "If the chat template writes none, give a plain text with --no-chat."
            )
        done += [before, new]
    return "".join(done) + text


def unmarked(text: str) -> str:
    return _MARKS.sub("", text)


def _is_marker(token: AddedToken, source: str) -> bool:
    name = token.content.strip()
    return bool(
        _BRACKETED.fullmatch(name) and (name in source or _MARKER.search(name) or _ANSWER_MARKER.search(name))
    )


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    """The longest name wins, as in a tokenizer. With no names, the pattern matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
