"""Rank documents by how well they answer a query.

It builds the model if need be, or opens `--program`.
"""

import argparse
from functools import partial

from pipeline.cli.console import Console, table
from pipeline.cli.texts import add_text_arguments, given_texts, opened_for
from stages.errors import InputError

_SHOWN_CHARACTERS = 100


def add_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument("--query", metavar="TEXT", help="Rank the documents by how well they answer this.")
    group.add_argument("--top", type=int, metavar="N", help="Give only the best so many documents.")
    add_text_arguments(group, "--document")


def run(arguments: argparse.Namespace, console: Console) -> int:
    from stages.lib.uses.shared.streaming import in_pieces

    if arguments.query is None:
        raise InputError("There is nothing to rank by. Give --query TEXT.")
    if arguments.top is not None and arguments.top < 1:
        raise InputError(f"--top is {arguments.top}. Give 1 or more.")
    documents = given_texts(arguments, "--document")
    keywords = {"prompt": arguments.prompt, "prompt_name": arguments.prompt_name}
    best: list[tuple[float, int, float, str]] = []
    with opened_for("rerank", arguments, console) as reading:
        submit = partial(
            reading.program.submit, arguments.query, truncate=not arguments.no_truncate, **keywords
        )
        for places, piece, ranking in in_pieces(documents, submit, "Scoring documents", console.progress):
            indices = range(reading.texts, reading.texts + len(piece))
            scored = zip((-ranking.logits).tolist(), indices, ranking.scores.tolist(), piece, strict=True)
            best = sorted([*best, *scored])[: arguments.top]
            reading.count(places, ranking)
        if best and not console.json:
            # A text is quoted with escapes, so that it takes one line and cannot steer a terminal.
            rows = [
                [str(index), f"{score:.4f}", repr(text[:_SHOWN_CHARACTERS])] for _, index, score, text in best
            ]
            console.say(table([["Index", "Score", "Document"], *rows], right=(0, 1), indent=""))
        results = [{"index": index, "score": score, "document": text} for _, index, score, text in best]
        return reading.finish(console, results=results)
