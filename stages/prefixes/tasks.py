"""Each file that `prefixes` names is tokenized, and then prefilled. Its tasks' part is the file's name."""

import os
from pathlib import Path

from stages.errors import InputError
from stages.lib.estimates import FP32, device_bytes
from stages.lib.request import Request
from stages.prefixes.options import OpeningOptions, PrefillOptions
from stages.tasks import MIB, Task

_BYTES_PER_TOKEN = 4
"""Text has about this many, which tells from a file's size how much state it will take."""


def token_tasks(request: Request) -> list[Task]:
    return [
        Task(OpeningOptions(request.shapes.ctx_len), name, memory=200 * MIB, files={name: path})
        for name, path in _files(request).items()
    ]


def tasks(request: Request) -> list[Task]:
    return [_prefill_task(request, name, path) for name, path in _files(request).items()]


def _prefill_task(request: Request, name: str, path: Path) -> Task:
    target, card, run, sizes = request.target, request.card, request.run_options, request.facts.sizes
    tokens = min(path.stat().st_size // _BYTES_PER_TOKEN, request.shapes.ctx_len)
    state = (sizes.kv_per_token * tokens + sizes.recurrent_state) * FP32
    resource = target.card_resource if card else None
    return Task(
        PrefillOptions(card, target.runner_version(run), run),
        name,
        disk=state,
        memory=400 * MIB + state + (0 if card else device_bytes(request)[0]),
        resource=resource,
        exclusive=bool(resource),
        code=request.target_code("validate"),
    )


def _files(request: Request) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for given in request.config.prefixes:
        request.require_generation("prefixes")
        if not os.path.isfile(path := Path(os.path.expanduser(given))):  # noqa: PTH111, PTH113 (never raise)
            raise InputError(f"prefixes has {path}, which is not a file. Give the path of a file.")
        if not files.setdefault(path.name, path).samefile(path):
            raise InputError(f"prefixes has two files that are named {path.name}. Rename one of them.")
    return files
