"""These functions say what each step of evaluating must do for a request. Unless asked, that is nothing.

Every build imports this module, so it imports the rest of the stage only where there is work.
"""

import os
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from stages.errors import InputError, install_extra
from stages.evaluate.settings import DEFAULT_WINDOW, FIELD_KEY, GENERATION_KEYS, SHARES, EvaluateSettings
from stages.lib.estimates import FP32, device_bytes
from stages.lib.probes.memory import prefers_layerwise
from stages.lib.request import Request
from stages.lib.uses.shared.use import TextUse, max_length
from stages.tasks import MIB, TORCH_MEMORY, Task

if TYPE_CHECKING:
    from stages.evaluate.options import Suite, TextOptions

BYTES_PER_TOKEN = 4
"""Text has about this many, which tells from a file's size how much will be stored for it."""


def text_tasks(request: Request) -> list[Task]:
    settings = _settings(request)
    if (path := data_file(settings)) is None or not request.use.generates:
        return []
    options = text_options(settings, request.shapes.ctx_len)
    check = partial(_check_data, path, settings.field)
    return [Task(options, check=check, files={f"data{path.suffix.lower()}": path})]


def original_tasks(request: Request) -> list[Task]:
    settings, sizes = _settings(request), request.facts.sizes
    if (path := data_file(settings)) is None or not request.use.generates:
        return []
    tokens = path.stat().st_size // BYTES_PER_TOKEN
    width = sizes.embedding // request.facts.vocab_size
    resident = sizes.largest_layer + 2 * sizes.embedding + sizes.vision_parameters
    disk = min(tokens, settings.max_tokens or tokens) * width * FP32
    return [Task(None, disk=disk, memory=2 * TORCH_MEMORY + resident * FP32)]


def data_tasks(request: Request) -> list[Task]:
    if not (_settings(request).data and request.use.generates):
        return []
    return [_running_the_program(request, request.facts.sizes.embedding * FP32)]


def expected_tasks(request: Request) -> list[Task]:
    settings, sizes = _settings(request), request.facts.sizes
    if (path := data_file(settings)) is None or not isinstance(use := request.use, TextUse):
        return []
    from stages.evaluate.options import RowsOptions

    layerwise = prefers_layerwise(request.facts)
    options = RowsOptions(max_length(request), settings.field, settings.max_tokens, layerwise)
    memory = TORCH_MEMORY + (sizes.largest_layer + sizes.embedding if layerwise else sizes.parameters) * FP32
    check = partial(_check_first_record, path, settings.field, as_pairs=use.reads_pairs)
    files = {f"data{path.suffix.lower()}": path}
    return [Task(options, memory=memory, check=check, files=files, code=use.code_of("reference"))]


def agreement_tasks(request: Request) -> list[Task]:
    if not _settings(request).data or request.use.generates:
        return []
    task = _running_the_program(request, 0)
    return [replace(task, code=task.code | request.use.code_of("validate"))]


def harness_tasks(request: Request) -> list[Task]:
    if not (settings := _settings(request)).tasks:
        return []
    from stages.evaluate.options import HarnessOptions
    from stages.evaluate.revisions import DataRevisions
    from stages.evaluate.task_files import files_of

    check_harness()
    suite = suite_of(settings)
    task = _running_the_program(request, TORCH_MEMORY)
    files = {str(path): path for path in files_of(suite)}
    revisions = DataRevisions(suite, tuple(files.values()), request.model_folder)
    return [replace(task, options=HarnessOptions(task.options, suite), files=files, revisions=revisions)]


def tasks(request: Request) -> list[Task]:
    if not (settings := _settings(request)).is_asked_for:
        return []
    from stages.evaluate.options import JudgeOptions

    return [Task(JudgeOptions(settings.budgets, request.accuracy_remedy), memory=100 * MIB)]


def _settings(request: Request) -> EvaluateSettings:
    if not (settings := request.section("evaluate", EvaluateSettings)).is_asked_for:
        return settings
    if isinstance(use := request.use, TextUse):
        settings.refuse_others([key for key, figure in SHARES.items() if figure in use.measures], use.name)
    else:
        request.require_generation("Evaluation")
        settings.refuse_others(GENERATION_KEYS, request.use_name)
    return settings


def data_file(settings: EvaluateSettings) -> Path | None:
    if not settings.data:
        return None
    if not (path := Path(os.path.expanduser(settings.data))).is_file():  # noqa: PTH111 (never raises)
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"evaluate.data is {path}, which {problem}. Give the path of a file.")
    return path


def text_options(settings: EvaluateSettings, ctx_len: int) -> "TextOptions":
    from stages.evaluate.options import TextOptions

    window = settings.window or min(ctx_len, DEFAULT_WINDOW)
    if window > ctx_len or window < 3:
        raise InputError(f"Windows of {max(window, 3)} tokens do not fit. Raise ctx_len, which is {ctx_len}.")
    return TextOptions(window, settings.field, settings.max_tokens)


def suite_of(settings: EvaluateSettings) -> "Suite":
    from stages.evaluate.options import Suite

    return Suite(
        tuple(map(os.path.expanduser, settings.tasks)),
        settings.include_path and os.path.expanduser(settings.include_path),  # noqa: PTH111 (never raises)
        settings.limit,
        settings.num_fewshot,
        settings.apply_chat_template,
        settings.enable_thinking,
        settings.think_end_token,
        settings.gen_kwargs,
    )


def _running_the_program(request: Request, further_memory: int) -> Task:
    from stages.evaluate.options import RunsOn

    target, card = request.target, request.card
    narrow = target.narrow_floats(request.programs)
    return Task(
        RunsOn(
            request.target_name,
            card,
            narrow is not None and narrow.is_simulated and card is None,
            request.run_options,
            request.kernels.identity,
        ),
        memory=400 * MIB + further_memory + (0 if card else sum(device_bytes(request))),
        resource=target.card_resource if card else None,
        exclusive=bool(card and target.card_resource),
        code=request.target_code("validate"),
    )


def _check_data(path: Path, field: str | None) -> None:
    from stages.lib.corpus import read_documents

    read_documents(path, field, field_key=FIELD_KEY)


def _check_first_record(path: Path, field: str | None, *, as_pairs: bool) -> None:
    from stages.lib.corpus import stream_pairs, stream_texts

    next((stream_pairs if as_pairs else stream_texts)(path, field, FIELD_KEY), None)


def check_harness() -> None:
    if find_spec("lm_eval") is None:
        raise InputError(f"evaluate.tasks needs lm-evaluation-harness. {install_extra('eval')}")
