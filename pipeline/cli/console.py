"""Results go to stdout; progress and messages go to stderr. With --json, the text goes there too."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from pipeline.cli.progress import LiveProgress, PlainProgress
from pipeline.results import FORMAT
from stages.progress import Progress


class ReportedError(Exception):
    """Ends a command whose failure has been shown already."""

    def __init__(self, status: int) -> None:
        self.status = status


class Console:
    def __init__(self, stdout: TextIO, stderr: TextIO, *, json: bool) -> None:
        self.json = json
        self._stdout, self._stderr = stdout, stderr
        live = stderr.isatty() and os.environ.get("TERM") != "dumb"
        self.progress: Progress = LiveProgress(stderr) if live else PlainProgress(stderr)

    def say(self, text: str = "", end: str = "\n") -> None:
        """Print the result for people."""
        _print(text + end, self._stderr if self.json else self._stdout)

    def aside(self, text: str, end: str = "\n") -> None:
        """Print what accompanies the result."""
        _print(text + end, self._stderr)

    def error(self, message: str) -> None:
        self.aside(f"Error: {message}")

    def document(self, fields: Mapping[str, Any]) -> None:
        """With --json, print the result for programs. A command prints one such document."""
        if self.json:
            text = json.dumps({"format": FORMAT, **fields}, default=os.fspath)
            # JSON has no NaN, which a report of an overflow may hold.
            strict = json.loads(text, parse_constant=lambda _: None)
            _print(f"{json.dumps(strict, indent=1)}\n", self._stdout)


def _print(text: str, stream: TextIO) -> None:
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:  # Such an error names no file, though the shell may have opened one for us.
        raise OSError(error.errno, error.strerror, os.path.realpath(f"/dev/fd/{stream.fileno()}")) from error


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), indent: str = "  ") -> str:
    """Return the rows in aligned columns. Those numbered in `right` end flush."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row)
        )
        for row in rows
    )
    return "\n".join(f"{indent}{line}".rstrip() for line in lines)
