"""Give each text's likeliest label and its score, one to a line.

It builds the model if need be, or opens `--program`.
"""

import argparse
from functools import partial

from pipeline.cli.console import Console
from pipeline.cli.texts import add_text_arguments, given_texts, opened_for


def add_arguments(group: argparse._ActionsContainer) -> None:
    add_text_arguments(group, prompts=False)


def run(arguments: argparse.Namespace, console: Console) -> int:
    from stages.lib.uses.shared.streaming import in_pieces

    texts, results = given_texts(arguments), []
    with opened_for("classify", arguments, console) as reading:
        submit = partial(reading.program.submit, truncate=not arguments.no_truncate)
        for places, _, found in in_pieces(texts, submit, "Classifying texts", console.progress):
            reading.count(places, found)
            for label, scores in zip(found.labels, found.scores.tolist(), strict=True):
                if console.json:
                    results.append({"label": label, "scores": scores})
                else:
                    console.say(f"{label if label.isprintable() else repr(label)}\t{max(scores):.4f}")
        return reading.finish(console, labels=reading.program.labels, results=results)
