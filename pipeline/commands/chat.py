"""Hold a conversation in the terminal.

It builds the model if need be, or opens `--program`. Lines can also be piped in, and then a turn that fails
ends the command with status 2.
"""

import argparse
from typing import TYPE_CHECKING

from pipeline.cli.console import Console
from pipeline.cli.opening import add_program_arguments, opened_program
from pipeline.cli.prompting import (
    DIALOGUE_HELP,
    add_prompting_arguments,
    decoding_keywords,
    read_conversation,
)
from stages.errors import InputError

if TYPE_CHECKING:
    from pipeline.building.workspace import SweepBuild, Workspace
    from pipeline.engine.nodes import Node
    from stages.lib.runtime.text.codec import TextCodec

EPILOG = f"In the conversation:\n{DIALOGUE_HELP}"


def add_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add(
        "--messages",
        type=read_conversation,
        metavar="FILE",
        help="Go on from the conversation in this JSON file.",
    )
    add(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help="End each answer after this many tokens. Without the flag, it may fill the context.",
    )
    add_prompting_arguments(group)
    add_program_arguments(group)


def run(arguments: argparse.Namespace, console: Console) -> int:
    from pipeline.cli.dialogue import Dialogue
    from stages.lib.runtime.bundle import adapter_id
    from stages.lib.runtime.prompts import ALL_THE_ROOM

    limit = ALL_THE_ROOM if arguments.max_new_tokens is None else arguments.max_new_tokens
    if limit < 1:
        raise InputError(f"max-new-tokens is {limit}. Give 1 or more.")
    decoding = decoding_keywords(arguments, max_new_tokens=limit)
    decoding["checkpoint_settings"] = arguments.checkpoint_settings is not False  # A chat samples by default.
    dialogue = Dialogue(arguments, decoding, console)
    with opened_program(arguments, console, _admit) as opened:
        program = opened.program
        _require_template(program.codec)
        adapter_id(arguments.adapter, program.adapters)
        dialogue.note(program.notes)
        console.aside(f"Talking to {opened.name}, on {program.runner}. /help lists the commands.")
        status = dialogue.run(program)
    about = {"runner": program.runner, "notes": dialogue.notes, "provenance": opened.provenance}
    console.document({"ok": not status, "messages": dialogue.messages, **about})
    return status


def _admit(workspace: "Workspace", build: "SweepBuild", missing: list["Node"]) -> None:
    from stages.lib.runtime.text.codec import TextCodec

    if missing and build.request.known_facts:
        _require_template(TextCodec(workspace.folder(build.nodes[0])))


def _require_template(codec: "TextCodec") -> None:
    if not codec.has_template:
        raise InputError("The checkpoint has no chat template. Use `generate`, which continues a plain text.")
