"""Results go to stdout; progress and messages go to stderr. With --json, the text goes there too."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from pipeline.cli.progress import LiveProgress, PlainProgress
from pipeline.results import FORMAT


class Console:
    def __init__(self, stdout: TextIO, stderr: TextIO, *, json: bool) -> None:
        self.json = json
        self._stdout, self._stderr = stdout, stderr
        live = stderr.isatty() and os.environ.get("TERM") != "dumb"
        self.progress = LiveProgress(stderr) if live else PlainProgress(stderr)

    def say(self, text: str = "", end: str = "\n") -> None:
        """The result, for people."""
        print(text, end=end, file=self._stderr if self.json else self._stdout, flush=True)

    def aside(self, text: str) -> None:
        """What accompanies the result."""
        print(text, file=self._stderr, flush=True)

    def error(self, message: str) -> None:
        self.aside(f"Error: {message}")

    def document(self, fields: Mapping[str, Any]) -> None:
        """The result, for programs. Printed only with --json, and a command prints one."""
        if self.json:
            text = json.dumps({"format": FORMAT, **fields}, default=os.fspath)
            # JSON has no NaN, which a report of an overflow may hold.
            strict = json.loads(text, parse_constant=lambda _: None)
            print(json.dumps(strict, indent=1), file=self._stdout, flush=True)


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), indent: str = "  ") -> str:
    """Aligned columns; those numbered in `right` end flush."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row)
        )
        for row in rows
    )
    return "\n".join(f"{indent}{line}".rstrip() for line in lines)
