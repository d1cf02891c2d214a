"""Ends a stream of text before a stop string, which may arrive in any number of pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, but holds back whatever may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def push(self, piece: str) -> str:
        """Take the next piece, and return the text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        if self.found:
            return ""
        text = self._held + piece
        # The one that is complete first wins, so the result does not depend on how the text was cut.
        if matches := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found, self._held = True, ""
            return text[: min(matches)[1]]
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
