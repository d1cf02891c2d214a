"""Takes any number of texts through a program, with only a few thousand in memory."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from stages.lib.uses.shared.program import wait_for
from stages.lib.uses.shared.tokenising import naming
from stages.progress import Progress

Result = TypeVar("Result")
_MOST_TEXTS, _MOST_CHARACTERS = 1024, 1 << 20


def in_pieces(
    texts: Iterable[tuple[str, str]],
    submit: Callable[[list[str]], Future[Result]],
    label: str,
    progress: Progress,
) -> Iterator[tuple[list[str], list[str], Result]]:
    """Take texts with their places in a file. Yield the places, the texts and the result of each piece."""
    with progress.task(label) as advance:
        for places, piece in _pieces(texts):
            with naming(places):
                result = wait_for(submit(piece))
            advance(len(piece))
            yield places, piece, result


def _pieces(texts: Iterable[tuple[str, str]]) -> Iterator[tuple[list[str], list[str]]]:
    places, piece, size = list[str](), list[str](), 0
    for place, text in texts:
        places.append(place)
        piece.append(text)
        if len(piece) == _MOST_TEXTS or (size := size + len(text)) >= _MOST_CHARACTERS:
            yield places, piece
            places, piece, size = [], [], 0
    if piece:
        yield places, piece
