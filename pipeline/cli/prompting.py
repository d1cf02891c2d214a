"""`generate` and `chat` share these flags, which say what a model is asked and how it answers."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from stages.errors import InputError
from stages.lib.corpus import parse_conversation
from stages.lib.corpus.files import read_bytes
from stages.lib.runtime.text.conversation import Conversation
from stages.unicode import decode_lines

STDIN = "-"
DIALOGUE_HELP = """\
  /image FILE   Show this image with the next message.
  /video FILE   Show this video with the next message.
  /tool TEXT    Give the result of the next function that the model called.
  /save FILE    Write the conversation, for --messages.
  /clear        Start again.
  /exit         Leave, as Ctrl-D does.
A line that ends in \\ goes on in the next. Ctrl-C stops an answer."""
_SAMPLING = {
    "temperature": (float, "T", "Sample at this temperature. 0 always takes the likeliest token."),
    "top_p": (float, "P", "Sample from the likeliest tokens that make up this share of the probability."),
    "top_k": (int, "N", "Sample from this many of the likeliest tokens. 0 is all."),
    "min_p": (float, "P", "Leave out the tokens that are less likely than this share of the likeliest."),
    "repetition_penalty": (float, "X", "Above 1, this discourages the tokens of the prompt and the answer."),
    "presence_penalty": (float, "X", "This is taken from the logit of each token that the answer has."),
    "frequency_penalty": (float, "X", "This is taken from a token's logit each time that the answer has it."),
}


def add_prompting_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    repeatable = partial(add, action="append", default=[])
    add("--adapter", metavar="NAME", help="Answer with this one of `model.adapters`.")
    add("--system", metavar="TEXT", help="Start the conversation with this system prompt.")
    add(
        "--tools",
        type=_read_tools,
        metavar="FILE",
        help="The model may call the functions in this JSON list.",
    )
    repeatable(
        "--template-arg",
        type=_template_argument,
        metavar="NAME=VALUE",
        help="Set a variable of the chat template, such as `enable_thinking=false`.",
    )
    repeatable("--image", type=Path, metavar="FILE", help="Show the model this image.")
    repeatable(
        "--video", type=Path, metavar="FILE", help="Show the model this video, which needs the `video` extra."
    )
    repeatable("--stop", metavar="TEXT", help="End the answer before this text.")
    for name, (kind, metavar, text) in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=text)
    add("--seed", type=int, default=0, metavar="N", help="Seed the sampling with this number.")
    add(
        "--checkpoint-settings",
        action=argparse.BooleanOptionalAction,
        help="Sample as the checkpoint's `generation_config.json` says, under your own flags; or ignore "
        "that file. With neither, `chat` samples so, and `generate` gives the greedy answer with the file's "
        "penalties and bans.",
    )


def decoding_keywords(arguments: argparse.Namespace, **more: Any) -> dict[str, Any]:
    """Return keywords of `Program.generate`. They are checked here, since a build may take long."""
    from stages.lib.runtime.sampling.decoding import Decoding
    from stages.lib.runtime.sampling.sampler import Sampling

    sampling = {name: value for name in (*_SAMPLING, "seed") if (value := vars(arguments)[name]) is not None}
    more |= {"stop": arguments.stop, "adapter": arguments.adapter}
    Decoding(sampling=Sampling(**sampling), **more)
    return sampling | more | {"checkpoint_settings": arguments.checkpoint_settings}


def template_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords of `listed`."""
    given = dict(arguments.template_arg)
    return {"system": arguments.system, "tools": arguments.tools, "template_arguments": given}


def read_text(name: str) -> str:
    """Return the text of a file, or of stdin for a dash."""
    return decode_lines(_read(name), name)


def read_conversation(name: str) -> Conversation:
    """Return the conversation in a file, or in stdin for a dash."""
    return parse_conversation(_read(name), Path("stdin" if name == STDIN else name))


def _read(name: str) -> bytes:
    return sys.stdin.buffer.read() if name == STDIN else read_bytes(Path(name).expanduser())


def _read_tools(name: str) -> Any:
    try:
        document = json.loads(read_text(name))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}). Correct it.") from error
    return document.get("tools", [document]) if isinstance(document, dict) else document


def _template_argument(text: str) -> tuple[str, Any]:
    """A value is read as JSON, with `True` and `False` as well. Anything else is a text."""
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise InputError(f"Cannot read --template-arg {text[:80]!r}. Give one like enable_thinking=false.")
    try:
        return name, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except (ValueError, RecursionError):
        return name, value
