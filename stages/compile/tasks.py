"""These functions say what the three steps of compiling must do for a request, and what that costs."""

from dataclasses import replace
from functools import partial
from typing import Any

from stages.lib.estimates import FP32, weight_bytes
from stages.lib.parts import Part
from stages.lib.request import Request
from stages.lib.targets.compile_options import AttachOptions
from stages.tasks import MIB, Task

LIGHT_MEMORY = 200 * MIB


def prepare_tasks(request: Request) -> list[Task]:
    tasks = []
    for options in request.programs:
        check = partial(request.target.check_fit, request.facts_of(options.part), options)
        task = _task(options, options.part, check=check, code=request.target_code("prepare"))
        if request.target.takes_adapters != "compiled" or not options.part.holds_sequences:
            task = replace(task, unread=("adapters",))
        if tuning := request.target.tuning_code(options):
            memory = LIGHT_MEMORY + _tuning_bytes(request, options.part)
            tasks.append(replace(task, memory=memory, code=task.code | tuning))
        else:
            tasks.append(replace(task, unread=(*task.unread, "model")))
    return tasks


def _tuning_bytes(request: Request, part: Part) -> int:
    """Return about what one layer's weights take, or the tower's, as stored and in two float32 copies."""
    sizes = request.facts.sizes
    weights = sizes.vision_parameters if part.graph.is_tower else sizes.largest_layer + sizes.embedding
    return 3 * FP32 * weights


def vendor_tasks(request: Request) -> list[Task]:
    tasks = []
    for options in request.programs:
        if call := request.vendor_call(options):
            binary = weight_bytes(request, options.part.graph, options.precision)
            reads = {"export": call.export_files, "prepared": call.prepared_files}
            task = _task(call.options, options.part, resource=call.resource, files=call.files, reads=reads)
            tasks.append(replace(task, disk=binary, memory=call.memory(binary) + LIGHT_MEMORY))
    return tasks


def tasks(request: Request) -> list[Task]:
    return [_task(each, each.part, disk=0, code=request.target_definition) for each in request.programs]


def attach_prepare_tasks(request: Request) -> list[Task]:
    tasks = []
    for each in request.programs if request.adapters else ():
        is_compiled = request.vendor_call(each) is not None
        options = AttachOptions(request.target_name, each.part.holds_sequences, is_compiled)
        tasks.append(_task(options, each.part, code=request.target_code("prepare")))
    return tasks


def attach_tasks(request: Request) -> list[Task]:
    return tasks(request) if request.adapters else []


def _task(options: Any, part: Part, **fields: Any) -> Task:
    """Return a task for one part, which reads the export of that part's graph."""
    return Task(options, part.name, memory=LIGHT_MEMORY, otherwise=(part.graph.name,), **fields)
