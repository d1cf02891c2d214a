"""Continue a prompt.

It builds the model if need be, or opens `--program`. A single prompt's text goes to stdout as it comes, and
the timings to stderr.
"""

import argparse
import re
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from pipeline.cli.console import Console, table
from pipeline.cli.opening import add_program_arguments, opened_program
from pipeline.cli.prompting import (
    STDIN,
    add_prompting_arguments,
    decoding_keywords,
    read_conversation,
    read_text,
    template_keywords,
)
from stages.errors import InputError
from stages.lib.runtime.results import Generation, TokenLogprobs
from stages.lib.runtime.text.conversation import Conversation, Video

if TYPE_CHECKING:
    from pipeline.building.workspace import SweepBuild, Workspace
    from pipeline.engine.nodes import Node
    from stages.lib.runtime.prompts import Prompt
    from stages.lib.runtime.text.codec import TextCodec


def add_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    prompt = partial(add, dest="prompts", action="append", default=[])
    prompt(
        "--prompt",
        metavar="TEXT",
        help="Continue this text, inside the model's chat template if it has one. Several prompts, given by "
        "this flag or the next three, run as a batch.",
    )
    prompt(
        "--prompt-file",
        type=read_text,
        metavar="FILE",
        help="Take a prompt from this UTF-8 or UTF-16 file, or with `-` from stdin.",
    )
    prompt(
        "--messages",
        type=read_conversation,
        metavar="FILE",
        help="Continue the conversation in this file, or with `-` in stdin. It is a JSON list of messages, "
        "an object with `messages`, `system` and `tools`, or another form that `evaluate.data` takes.",
    )
    prompt(
        "--token-ids",
        type=token_ids,
        metavar="1,2,3",
        help="Continue these tokens, which needs no tokenizer.",
    )
    add("--no-chat", action="store_true", help="Do not put the prompt inside the chat template.")
    add(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help="End the answer after this many tokens. Without the flag it is 256, or what `ctx_len` has room "
        "for. A number that does not fit is refused.",
    )
    add("--ignore-stop", action="store_true", help="Go on past a stop token.")
    add(
        "--logprobs",
        type=int,
        metavar="N",
        help="Give each token's log-probability, and this many of the likeliest tokens in its place.",
    )
    add_prompting_arguments(group)
    add_program_arguments(group)


def token_ids(text: str) -> list[int]:
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
        raise InputError(f"Cannot read --token-ids {text[:80]!r}. Give whole numbers, like 1,2,3.")
    return [int(word) for word in words]


def run(arguments: argparse.Namespace, console: Console) -> int:
    from stages.lib.runtime.prompts import listed

    if not arguments.prompts:
        raise InputError("There is nothing to continue. Give --prompt TEXT or --token-ids 1,2,3.")
    if STDIN in arguments.prompts:
        console.aside("Note: the prompt is a dash. To read it from stdin, give --prompt-file -")
    prompts = listed(arguments.prompts, **template_keywords(arguments))
    keywords = decoding_keywords(
        arguments,
        max_new_tokens=arguments.max_new_tokens,
        ignore_stop=arguments.ignore_stop,
        logprobs=arguments.logprobs,
    )
    streamed = len(prompts) == 1 and not console.json
    with opened_program(arguments, console, partial(_check_prompts, prompts, arguments)) as opened:
        program = opened.program
        generation = program.generate(
            prompts,
            images=arguments.image,
            videos=arguments.video,
            chat=not arguments.no_chat,
            on_text=(lambda _, text: console.say(text, end="")) if streamed else None,
            **keywords,
        )
        if not console.json:
            _show(generation, program.codec, console, streamed=streamed)
    notes = [*program.notes, *generation.notes]
    for line in (*(f"Note: {note}" for note in notes), f"{_speed(generation)}, on {program.runner}"):
        console.aside(line)
    about = {"runner": program.runner, "notes": notes, "provenance": opened.provenance}
    console.document({"ok": True, **asdict(generation), **about})
    return 0


def _check_prompts(
    prompts: list["Prompt"],
    arguments: argparse.Namespace,
    workspace: "Workspace",
    build: "SweepBuild",
    missing: list["Node"],
) -> None:
    """Refuse a prompt now, if the program that would refuse it has yet to be built."""
    from stages.lib.runtime.bundle import adapter_id
    from stages.lib.runtime.prompts import check_prompts, new_token_budget

    request = build.request
    adapter_id(arguments.adapter, request.adapters)
    if request.known_facts is None:
        for prompt in prompts:
            length = 1 if isinstance(prompt, str | Conversation) else len(prompt)
            new_token_budget(length, request.shapes.ctx_len, arguments.max_new_tokens)
    elif missing:
        check_prompts(
            workspace.folder(build.nodes[0]),
            prompts,
            images=[*arguments.image, *map(Video, arguments.video)],
            image_sizes=request.image_sizes if request.target.static_shapes else None,
            chat=not arguments.no_chat,
            ctx_len=request.shapes.ctx_len,
            max_new_tokens=arguments.max_new_tokens,
        )


def _show(generation: Generation, codec: "TextCodec", console: Console, *, streamed: bool) -> None:
    for number, output in enumerate(generation.outputs, 1):
        # A stop string may leave an answer empty, though its tokens have text.
        ids = "" if codec.decode(output.token_ids) else ",".join(map(str, output.token_ids))
        console.say(ids if streamed else f"[{number}] {output.text or ids}")
        if output.logprobs:
            console.say(table([_logprobs_row(each, codec) for each in output.logprobs], right=(1,)))


def _logprobs_row(chosen: TokenLogprobs, codec: "TextCodec") -> list[str]:
    def spell(token: int) -> str:
        spelt = codec.token_bytes(token)
        return repr(spelt.decode(errors="backslashreplace")) if spelt else str(token)

    likeliest = ", ".join(f"{spell(token)} {logprob:.3f}" for token, logprob in chosen.top)
    return [spell(chosen.token_id), f"{chosen.logprob:.3f}", likeliest]


def _speed(generation: Generation) -> str:
    metrics, outputs = generation.metrics, generation.outputs
    drafted, accepted = sum(o.draft_tokens for o in outputs), sum(o.accepted_tokens for o in outputs)
    return (
        f"TTFT {metrics.ttft_s:.3f} s, decode {metrics.decode_tokens_per_s:.1f} tokens/s, "
        f"total {metrics.total_tokens_per_s:.1f} tokens/s, end to end {metrics.e2e_s:.2f} s"
    ) + f", {accepted} of {drafted} guesses accepted" * bool(drafted)
