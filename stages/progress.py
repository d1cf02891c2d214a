"""How a stage tells its caller what it is doing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

Advance = Callable[[int], None]
Unit = Literal["bytes", "items"]


class Progress:
    """Reports nothing. A front end overrides both methods, which any thread may call."""

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: Unit = "items") -> Iterator[Advance]:
        """Span a piece of work. The yielded function takes the amount just finished."""
        yield lambda amount: None

    def note(self, message: str) -> None:
        """Say something that the user should read."""
