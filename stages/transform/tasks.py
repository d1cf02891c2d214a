"""What the transform stage is asked to do for a request, and roughly what that costs."""

from stages.lib.request import Request
from stages.tasks import Code, Task
from stages.transform.options import TransformOptions


def tasks(request: Request) -> list[Task]:
    code = request.use.code_of("transform")
    return [
        Task(
            TransformOptions(request.use_name, graph),
            graph.name,
            code=code | Code((graph.wrapper.partition(":")[0],)),
        )
        for graph in request.graphs
    ]
