"""The commands embed, rerank and classify read their texts and open their program alike."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.cli.console import Console
from pipeline.cli.opening import add_program_arguments, found_program
from stages.errors import InputError

if TYPE_CHECKING:
    from pipeline.building.workspace import SweepBuild, Workspace
    from pipeline.engine.nodes import Node
    from stages.lib.uses.shared.program import TextResult

_LISTED_CUTS = 5


def add_text_arguments(
    group: argparse._ActionsContainer, flag: str = "--text", *, prompts: bool = True
) -> None:
    add = group.add_argument
    add(flag, dest="texts", action="append", default=[], metavar="TEXT", help="Read this text.")
    add(
        "--input",
        metavar="FILE",
        help="Read the texts from this file, or with `-` from stdin. It has a text on each line, or is JSON "
        "Lines, CSV or Parquet.",
    )
    add(
        "--field",
        metavar="NAME",
        help="This field or column of `--input` holds the text. Without the flag, it is `text`.",
    )
    if prompts:
        add("--prompt", metavar="TEXT", help="Put this before each text, or make it the instruction.")
        add("--prompt-name", metavar="NAME", help="Take one of the checkpoint's prompts, such as `query`.")
    add("--no-truncate", action="store_true", help="Refuse a text that is too long, in place of cutting it.")
    add_program_arguments(group)


def given_texts(arguments: argparse.Namespace, flag: str = "--text") -> Iterator[tuple[str, str]]:
    """Return each text with its place. The first is read now, so that a wrong file costs no build."""
    from itertools import chain, islice

    from stages.lib.corpus import stream_texts

    if bool(arguments.texts) == bool(arguments.input):
        raise InputError(f"Give either {flag} TEXT or --input FILE.")
    if arguments.texts:
        return ((f"{flag} number {number}", text) for number, text in enumerate(arguments.texts, 1))
    path = Path("/dev/stdin" if arguments.input == "-" else arguments.input).expanduser()
    texts = stream_texts(path, arguments.field, "--field")
    return chain(list(islice(texts, 1)), texts)


@dataclass
class Reading:
    """An open program, and a count of what it has read."""

    program: Any
    provenance: dict[str, Any] | None
    texts: int = 0
    tokens: int = 0
    truncated: int = 0
    first_cuts: list[str] = field(default_factory=list)

    def count(self, places: list[str], result: "TextResult") -> None:
        self.texts += len(places)
        self.tokens += result.tokens
        self.truncated += len(result.truncated)
        self.first_cuts += [places[at] for at in result.truncated[: _LISTED_CUTS - len(self.first_cuts)]]

    def finish(self, console: Console, **results: Any) -> int:
        """Show the notes and the counts, and give the results to --json."""
        notes, runner = list(self.program.notes), self.program.runner
        if self.truncated:
            places = "; ".join(self.first_cuts + ["..."] * (self.truncated > _LISTED_CUTS))
            cut = f"{self.truncated:,} of {self.texts:,} texts to {self.program.max_length} tokens"
            notes.append(f"Cut {cut}: {places}")
        for note in notes:
            console.aside(f"Note: {note}")
        console.aside(f"Texts: {self.texts:,}, tokens: {self.tokens:,}, on {runner}")
        counts = {"texts": self.texts, "tokens": self.tokens, "truncated": self.truncated}
        about = {"runner": runner, "notes": notes, "provenance": self.provenance}
        console.document({"ok": True, **results, **counts, **about})
        return 0


@contextmanager
def opened_for(use: str, arguments: argparse.Namespace, console: Console) -> Iterator[Reading]:
    """Keep a program of this use open until the block ends. Another is refused before it is built."""
    from pipeline.programs.opening import open_program

    def require(name: str) -> None:
        if name != use:
            raise InputError(
                f"This command needs a model whose use is {use!r}, and this one's use is {name!r}. Name "
                f"another model, or if this one was trained for that, build it with model.use={use}."
            )

    def admit(workspace: "Workspace", build: "SweepBuild", missing: list["Node"]) -> None:
        if build.request.known_facts:
            require(build.request.use_name)

    with found_program(arguments, console, admit) as found:
        require(found.stored.use_name)
        allow_failed = arguments.allow_failed
        with open_program(
            found.stored, found.options, console.progress, allow_failed=allow_failed
        ) as program:
            yield Reading(program, found.provenance)
