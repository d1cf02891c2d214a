"""What the compile stage is asked to do for a request, and roughly what that costs."""

from functools import partial

from stages.lib.estimates import weight_bytes
from stages.lib.request import Request
from stages.tasks import MIB, Task


def tasks(request: Request) -> list[Task]:
    tasks = []
    for part in request.program_parts:
        options = request.compile_options(part)
        has_compiler = getattr(options.hardware, "sdk_version", None) is not None
        binary = weight_bytes(request, part, options.precision) if has_compiler else 0
        resource = f"{request.target_name}_sdk" if has_compiler else None
        check = partial(request.target.check_fit, request.facts, options)
        tasks.append(Task(options, part, binary + MIB, 2 * binary + 200 * MIB, resource, check=check))
    return tasks
