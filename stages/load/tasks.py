"""What the load stage is asked to do for a request, and roughly what that costs."""

import os
from functools import partial
from pathlib import Path

from stages.errors import InputError
from stages.lib.request import Request
from stages.lib.uses import find_use, use_names
from stages.load.options import AdapterOptions, LoadOptions
from stages.tasks import Code, Task


def tasks(request: Request) -> list[Task]:
    model = request.config.model
    options = LoadOptions(model.layers, model.vision, model.split_images, model.use)
    code = Code()
    for name in [model.use] if model.use else use_names():
        code |= find_use(name).code_of("load")
    if not model.chat_template:
        return [Task(options, code=code)]
    if not (path := Path(os.path.expanduser(model.chat_template))).is_file():  # noqa: PTH111 (never raises)
        raise InputError(
            f"model.chat_template is {model.chat_template[:200]}, which is no file. Give its path."
        )
    return [Task(options, code=code, files={"chat_template": path}, check=partial(_check_template, path))]


def _check_template(path: Path) -> None:
    from stages.lib.runtime.text.chat_template import check_syntax
    from stages.load.chat_template import read_template

    check_syntax(read_template(path), path)


def adapter_tasks(request: Request) -> list[Task]:
    model, tasks = request.config.model, []
    # A step reads the factors of all its adapters, so they are as narrow as the base's sensitive matrices.
    bits = 16 if request.target.takes_adapters == "compiled" else request.precision.bits("sensitive")
    dtype = "int8" if bits == 8 else f"float{bits}"
    for name in request.adapters:
        graph, is_shared = request.stateful_parts[0].graph.name, model.adapter_named(name).base_tokenizer
        tasks.append(Task(AdapterOptions(name, graph, dtype, model.layers, is_shared), name))
    return tasks
