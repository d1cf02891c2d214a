"""Writes the server's log to a stream, as text or with a JSON object on each line."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TextIO

from stages.progress import Progress

LEVELS = ("debug", "info", "warning", "error")
FORMATS = ("text", "json")


class LoggedProgress(Progress):
    """Once the server runs, all that it says goes through the log."""

    def note(self, message: str) -> None:
        logging.getLogger(__name__).info("%s", message)


class LineFormatter(logging.Formatter):
    """Writes a message and the `fields` that were logged with it."""

    def __init__(self, format: str) -> None:
        super().__init__()
        self._is_json = format == "json"

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message, fields = (
            record.levelname.lower(),
            super().format(record),
            vars(record).get("fields", {}),
        )
        if self._is_json:
            return json.dumps({"time": time, "level": level, "message": message, **fields})
        return " ".join([time, level, message, *(f"{name}={_word(value)}" for name, value in fields.items())])


def _word(value: object) -> str:
    text = str(value)
    return text if text.isprintable() and not {*' "='} & {*text} else json.dumps(text)


@contextmanager
def logging_to(stream: TextIO, level: str, format: str) -> Iterator[None]:
    """Log the server's messages from this level up, and uvicorn's warnings."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(LineFormatter(format))
    handler.setLevel(level.upper())
    ours, uvicorns = logging.getLogger(__package__), logging.getLogger("uvicorn")
    ours.setLevel(level.upper())
    for logger in (ours, uvicorns):
        logger.addHandler(handler)
        logger.propagate = False  # A library that a build imported may have given the root a handler.
    try:
        yield
    finally:
        for logger in (ours, uvicorns):
            logger.removeHandler(handler)
            logger.propagate = True
