"""Build if need be, then continue a prompt. The text goes to stdout as it comes."""

import argparse
import re
from dataclasses import asdict
from functools import partial
from pathlib import Path

from pipeline.cli.arguments import add_build_arguments
from pipeline.cli.building import building, report_failures, summarise
from pipeline.cli.console import Console
from pipeline.engine.nodes import Node
from pipeline.workspace import SweepBuild, Workspace
from stages.errors import InputError
from stages.lib.runtime.results import Generation, Metrics


def add_arguments(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    prompt = partial(add, dest="prompts", action="append", default=[])
    prompt("--prompt", metavar="TEXT", help="repeat it for a batch")
    prompt("--token-ids", type=token_ids, metavar="1,2,3", help="a prompt that needs no tokenizer")
    add("--image", type=Path, action="append", default=[], metavar="FILE", help="repeatable")
    add("--max-new-tokens", type=int, metavar="N", help="default: 256, or what ctx_len has room for")
    add("--no-chat", action="store_true", help="do not wrap the prompt in the chat template")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample from this share of the probability")
    add("--seed", type=int, default=0, metavar="N", help="for sampling")
    add("--ignore-stop", action="store_true", help="go on past a stop token")
    add_build_arguments(group)


def token_ids(text: str) -> list[int]:
    words = text.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words):
        raise InputError(f"Cannot read --token-ids {text[:80]!r}. Give whole numbers, like 1,2,3.")
    return [int(word) for word in words]


def run(arguments: argparse.Namespace, console: Console) -> int:
    from pipeline.programs import open_bundle
    from stages.lib.runtime.sampling import Sampling

    if not arguments.prompts:
        raise InputError("There is nothing to continue. Give --prompt TEXT or --token-ids 1,2,3.")
    sampling = Sampling(arguments.temperature, arguments.top_p, arguments.seed)
    admit = partial(_check_prompts, arguments)
    built = building(arguments, console, needs="compile", single=True, runs_programs=True, admit=admit)
    with built as (workspace, result):
        if not result.ok:
            console.document({**result.to_json(), "error": result.builds[0].error})
            return report_failures(workspace, console)
        if any(step.status != "cached" for step in result.builds[0].stages):
            summarise(workspace, result, console.aside)
        (build,) = workspace.builds
        streamed = len(arguments.prompts) == 1 and not console.json
        with open_bundle(workspace.bundle(build), build.request.run_options, console.progress) as program:
            generation = program.generate(
                arguments.prompts,
                images=arguments.image,
                max_new_tokens=arguments.max_new_tokens,
                chat=not arguments.no_chat,
                ignore_stop=arguments.ignore_stop,
                on_text=(lambda _, text: console.say(text, end="")) if streamed else None,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                seed=sampling.seed,
            )
    notes = [*program.notes, *generation.notes]
    if not console.json:
        _show(generation, console, streamed=streamed)
    for line in (*(f"Note: {note}" for note in notes), f"{_speed(generation.metrics)}, on {program.runner}"):
        console.aside(line)
    about = {"runner": program.runner, "notes": notes, "provenance": result.builds[0].provenance}
    console.document({"ok": True, **asdict(generation), **about})
    return 0


def _check_prompts(
    arguments: argparse.Namespace, workspace: Workspace, build: SweepBuild, missing: list[Node]
) -> None:
    """Refuse a prompt now, if the program that would refuse it has yet to be built."""
    from stages.lib.runtime.prompts import check_prompts, new_token_budget

    request = build.request
    if request.known_facts is None:
        for prompt in arguments.prompts:
            length = 1 if isinstance(prompt, str) else len(prompt)
            new_token_budget(length, request.config.ctx_len, arguments.max_new_tokens)
    elif missing:
        check_prompts(
            workspace.folder(build.nodes[0]),
            arguments.prompts,
            images=arguments.image,
            image_sizes=request.image_sizes,
            chat=not arguments.no_chat,
            ctx_len=request.shapes.ctx_len,
            max_new_tokens=arguments.max_new_tokens,
        )


def _show(generation: Generation, console: Console, *, streamed: bool) -> None:
    for number, output in enumerate(generation.outputs, 1):
        ids = "" if output.text else ",".join(map(str, output.token_ids))
        console.say(ids if streamed else f"[{number}] {output.text or ids}")


def _speed(metrics: Metrics) -> str:
    return (
        f"TTFT {metrics.ttft_s:.3f} s, decode {metrics.decode_tokens_per_s:.1f} tokens/s, "
        f"total {metrics.total_tokens_per_s:.1f} tokens/s, end to end {metrics.e2e_s:.2f} s"
    )
