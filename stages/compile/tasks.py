"""What the compile stage is asked to do for a request, and roughly what that costs."""

from functools import partial

from stages.compile.stage import StageOptions
from stages.lib.estimates import weight_bytes
from stages.lib.request import Request
from stages.tasks import MIB, Task


def tasks(request: Request) -> list[Task]:
    tasks = []
    for part in request.program_parts:
        prepared, call = request.compile_options(part), request.vendor_call(part)
        options = StageOptions(
            **vars(prepared), vendor=call.options if call else None, files=call.files if call else {}
        )
        binary = weight_bytes(request, part, options.precision) if call else 0
        resource = call.resource if call else None
        check = partial(request.target.check_fit, request.facts, prepared)
        tasks.append(Task(options, part, binary + MIB, 2 * binary + 200 * MIB, resource, check=check))
    return tasks
