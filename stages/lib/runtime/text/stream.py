"""Turns tokens into text one at a time, and ends the text before a stop string."""

from collections.abc import Iterable, Sequence

from stages.lib.runtime.text.vocabulary import Decoder


class TextStream:
    """Gives text as its tokens arrive, and holds back what a later token could change.

    The pieces add up to the text of all the tokens. `after` is the prompt, if the text continues it: a
    tokenizer like Llama 2's drops the space before a text's first word, which a continuation needs.
    """

    def __init__(self, decoder: Decoder, after: Sequence[int] = ()) -> None:
        self._decoder = decoder
        self._kept: dict[int, str] = {}
        shown = ([int(token)] for token in reversed(after) if decoder.is_shown(int(token)))
        self._start_after(next((one for one in shown if decoder.settled(one) == decoder.decode(one)), []))

    def keep(self, text: str) -> None:
        """Spell the special tokens that occur in this text, so that whatever looks for it can find it."""
        self._kept |= {token: name for token, name in self._decoder.special_tokens.items() if name in text}

    def drop(self, tokens: Iterable[int]) -> None:
        """Leave these special tokens out after all."""
        for token in tokens:
            self._kept.pop(token, None)

    def push(self, token: int) -> str:
        """Take the next token, and return the text that it completes, which may be empty."""
        if token in self._kept:
            before = self.flush()
            self._start_after(self._held or self._context)
            return before + self._kept[token]
        if not self._held and (piece := self._decoder.fixed_text(token)) is not None:
            return piece
        if not self._decoder.is_shown(token):
            return ""
        self._held.append(token)
        tokens = self._context + self._held
        settled = self._decoder.settled(tokens)
        piece = self._take(settled)
        if piece and settled == self._decoder.decode(tokens):
            self._start_after(self._held)
        return piece

    def flush(self) -> str:
        """Return the text that is still held back, once no more tokens will come."""
        return self._take(self._decoder.decode(self._context + self._held))

    def _take(self, text: str) -> str:
        piece = text[self._given :]
        self._given += len(piece)
        return piece

    def _start_after(self, context: list[int]) -> None:
        """Only the latest tokens are decoded again, since a token's spelling depends on the one before."""
        self._context = context
        self._held: list[int] = []
        self._given: int = len(self._decoder.decode(context))


class StopStrings:
    """Passes text on, but holds back whatever may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found: str | None = None

    def push(self, piece: str) -> str:
        """Take the next piece, and return the text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        if self.found:
            return ""
        text = self._held + piece
        # The one that is complete first wins, so the result does not depend on how the text was cut.
        if matches := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(matches)
            self.found, self._held = text[start:end], ""
            return text[:start]
        tails = (start for start in range(len(text)) if self._may_start(text[start:]))
        start = next(tails, len(text))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """Return the text that is still held back, now that no more is coming."""
        held, self._held = self._held, ""
        return held

    def _may_start(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
