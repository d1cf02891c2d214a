"""These functions say what the three steps of compiling must do for a request, and what that costs."""

from dataclasses import replace
from functools import partial

from stages.lib.estimates import FP32, weight_bytes
from stages.lib.request import Request
from stages.tasks import MIB, Task

LIGHT_MEMORY = 200 * MIB


def prepare_tasks(request: Request) -> list[Task]:
    tasks = []
    for part in request.program_parts:
        options = request.compile_options(part)
        check = partial(request.target.check_fit, request.facts, options)
        task = Task(options, part, memory=LIGHT_MEMORY, check=check, code=request.target_code("prepare"))
        if tuning := request.target.tuning_code(options):
            tasks.append(
                replace(task, memory=LIGHT_MEMORY + _tuning_bytes(request, part), code=task.code | tuning)
            )
        else:
            tasks.append(replace(task, unread=("model",)))
    return tasks


def _tuning_bytes(request: Request, part: str) -> int:
    """Return about what one layer's weights take, or the tower's, as stored and in two float32 copies."""
    sizes = request.facts.sizes
    return 3 * FP32 * (sizes.vision_parameters if part == "vision" else sizes.largest_layer + sizes.embedding)


def vendor_tasks(request: Request) -> list[Task]:
    tasks = []
    for part in request.program_parts:
        if call := request.vendor_call(part):
            binary = weight_bytes(request, part, request.precision_of(part))
            reads = {"export": call.export_files, "prepared": call.prepared_files}
            memory = 2 * binary + LIGHT_MEMORY
            tasks.append(
                Task(call.options, part, binary, memory, call.resource, files=call.files, reads=reads)
            )
    return tasks


def tasks(request: Request) -> list[Task]:
    return [
        Task(request.compile_options(part), part, 0, LIGHT_MEMORY, code=request.target_definition)
        for part in request.program_parts
    ]
