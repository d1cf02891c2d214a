"""Turn texts into vectors.

It builds the model if need be, or opens `--program`. A large file is streamed to `--out`.
"""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.cli.console import Console
from pipeline.cli.texts import add_text_arguments, given_texts, opened_for
from stages.errors import InputError

if TYPE_CHECKING:
    from stages.lib.uses.embed.program import Embeddings


def add_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="Write the vectors to this `.npy` or `.parquet` file. Without the flag, each is printed as a "
        "JSON list on a line.",
    )
    add("--dimensions", type=int, metavar="N", help="Keep only the first so many values of each vector.")
    add_text_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    from stages.lib.uses.embed.files import check_destination, write_vectors
    from stages.lib.uses.shared.streaming import in_pieces

    texts, out = given_texts(arguments), arguments.out and arguments.out.expanduser()
    if out:
        check_destination(out)
        if arguments.input and out.resolve() == Path(arguments.input).expanduser().resolve():
            raise InputError(f"--out {out} would replace --input. Give another path.")
    keywords = {name: getattr(arguments, name) for name in ("prompt", "prompt_name", "dimensions")}
    with opened_for("embed", arguments, console) as reading:
        submit = partial(reading.program.submit, truncate=not arguments.no_truncate, **keywords)

        def pieces() -> Iterator[tuple[list[str], "Embeddings"]]:
            for places, piece, result in in_pieces(texts, submit, "Embedding texts", console.progress):
                reading.count(places, result)
                yield piece, result

        if out:
            write_vectors(out, pieces(), arguments.dimensions or reading.program.dimensions)
            console.aside(f"Wrote {out}")
            return reading.finish(console, out=out)
        vectors = (vector for _, result in pieces() for vector in result.vectors.tolist())
        if console.json:
            return reading.finish(console, vectors=list(vectors))
        for vector in vectors:
            console.say(json.dumps(vector))
        return reading.finish(console)
