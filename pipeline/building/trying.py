"""Tries a finished build briefly, so that it can be compared with others: its size, speed and answers."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, cast

from pipeline.building.preflight import memory_shortfall
from pipeline.building.recording import stored_program
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.figures import Speed
from stages.errors import InputError, StageError
from stages.evaluate.options import RunsOn
from stages.evaluate.settings import FIELD_KEY, EvaluateSettings
from stages.evaluate.tasks import data_file
from stages.lib.estimates import compiled_weight_bytes, device_bytes
from stages.lib.ir.interface import WEIGHTS_FILE
from stages.lib.request import Request
from stages.lib.runtime.options import BenchOptions
from stages.lib.runtime.text.conversation import Conversation
from stages.lib.targets.sizing import RunWork

if TYPE_CHECKING:
    from stages.lib.corpus import Document
    from stages.lib.runtime.program import Program

PROMPT_TOKENS = 512
ANSWER_TOKENS = 64
OPENING_CHARACTERS = 200
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "A train covers 180 km in 2 hours. What is its average speed?",
)


@dataclass(frozen=True)
class Prompt:
    shown: str
    content: str | Conversation
    is_chat: bool = True
    """Whether it goes through the chat template. The opening of a document is only continued."""


def weights_size(workspace: Workspace, build: SweepBuild) -> int:
    """Return the bytes of a build's weights: as exported, or by calculation where a compiler shrinks them."""
    request, exports = build.request, (workspace.outcome(node).manifest for node in build.nodes_of("export"))
    files = (file for export in exports if export for file in export.files.items())
    size = sum(file.size for name, file in files if name.startswith(WEIGHTS_FILE))
    is_final = size and request.precision.exported_as == request.precision
    return size if is_final else compiled_weight_bytes(request)


def prompt_length(request: Request, asked: int | None = None) -> int:
    """Return the length of the prompt at which speed is taken."""
    room = BenchOptions().lengths(request.shapes.ctx_len)[1]["full"]
    if asked and asked > room:
        raise InputError(
            f"choose.prompt_tokens is {asked}, and ctx_len leaves room for {room} before the answer. "
            "Lower it, or raise ctx_len."
        )
    return asked or min(PROMPT_TOKENS, room)


def can_be_timed(request: Request) -> bool:
    return request.target.runs_at_own_speed(request.target_settings, request.programs)


def calculated_speed(request: Request, prompt_tokens: int) -> Speed | None:
    """Return the ceiling of a program's devices, if its target calculates one."""
    shapes, sizings = request.shapes, request.sizings

    def seconds(work: RunWork | None, position: float) -> float | None:
        if not (work and work.max_tokens_per_s and work.max_tokens_per_s_at_full_context):
            return None
        empty, full = work.tokens / work.max_tokens_per_s, work.tokens / work.max_tokens_per_s_at_full_context
        return empty + (full - empty) * position / shapes.ctx_len

    prefill = next((sizing.prefill for sizing in sizings if sizing.prefill), None)
    decode = next((sizing.decode for sizing in sizings if sizing.decode), None)
    chunk, step = seconds(prefill, prompt_tokens / 2), seconds(decode, prompt_tokens)
    if not (chunk and step and decode):
        return None
    chunks = math.ceil(prompt_tokens / shapes.prefill_seq_len)
    return Speed(chunks * chunk, decode.tokens / step, prompt_tokens, None)


def speed_of(workspace: Workspace, build: SweepBuild) -> Speed | None:
    """Time a build where its device is at hand, and else calculate its speed."""
    request, length = build.request, prompt_length(build.request)
    return (
        timed_speed(workspace, build, length) if can_be_timed(request) else calculated_speed(request, length)
    )


def timed_speed(workspace: Workspace, build: SweepBuild, prompt_tokens: int) -> Speed:
    from pipeline.programs.opening import open_program
    from stages.lib.runtime.benchmark import measure

    request, options = build.request, build.request.run_options
    _require_memory(request)
    if request.config.speculation.method == "auto" and not request.config.speculation.model:
        options = replace(options, speculation="off")  # Answers to random tokens are too easy to guess.
    with open_program(stored_program(workspace, build), options, workspace.progress) as program:
        timing = BenchOptions(prompt_tokens=prompt_tokens)
        (found,) = measure(cast("Program", program), timing, workspace.progress)
        return Speed.of(found, program.runner)


def prompts_for(request: Request, given: Sequence[str]) -> list[Prompt]:
    """Return the prompts that were given, else the first few of the user's text, else our own."""
    from stages.lib.corpus import read_documents

    settings = request.section("evaluate", EvaluateSettings)
    if not given and (path := data_file(settings)):
        documents = read_documents(path, settings.field, field_key=FIELD_KEY)
        if own := list(islice((each for one in documents for each in _openings(one)), len(QUESTIONS))):
            return own
    return [Prompt(text, text) for text in given or QUESTIONS]


def answers(workspace: Workspace, build: SweepBuild, prompts: Sequence[Prompt]) -> list[str]:
    """Return the greedy answer to each prompt. Without a card, the host rounds as the card would."""
    from stages.evaluate.measuring import open_program

    request, target = build.request, build.request.target
    if not request.card and target.emulated_runs(request.facts, request.programs) is not None:
        raise StageError("Only an emulator could run it here, which is too slow.")
    _require_memory(request)
    narrow = target.narrow_floats(request.programs)
    simulates = narrow is not None and narrow.is_simulated and request.card is None
    device = RunsOn(request.target_name, request.card, simulates, request.run_options)
    with (
        workspace.progress.task(f"Answering {len(prompts)} prompts"),
        open_program(workspace.bundle(build), device, workspace.progress) as program,
    ):
        return [_answer(program, prompt) for prompt in prompts]


def _answer(program: "Program", prompt: Prompt) -> str:
    most = min(ANSWER_TOKENS, program.ctx_len // 4)
    try:
        (output,) = program.generate(prompt.content, chat=prompt.is_chat, max_new_tokens=most).outputs
    except InputError as error:  # One prompt may be too long, and the others still tell something.
        return f"(No answer. {error})"
    return output.text + "\N{HORIZONTAL ELLIPSIS}" * (output.finish_reason == "length")


def _openings(document: "Document") -> Iterator[Prompt]:
    """Yield a conversation up to its first question, or the start of each of a text's paragraphs."""
    if isinstance(content := document.content, str):
        for paragraph in filter(str.strip, content.split("\n\n")):
            opening, *_ = textwrap.wrap(paragraph.strip()[: 2 * OPENING_CHARACTERS], OPENING_CHARACTERS)
            yield Prompt(opening, opening, is_chat=False)
    elif "user" in (roles := [message["role"] for message in content.messages]):
        asked = content.messages[: roles.index("user") + 1]
        question = asked[-1]["content"]
        yield Prompt(question, question if document.is_instruction else replace(content, messages=asked))


def _require_memory(request: Request) -> None:
    if not request.card and (shortfall := memory_shortfall("Running it", device_bytes(request)[0])):
        raise StageError(shortfall)
