"""What the export stage is asked to do for a request, and roughly what that costs."""

from stages.export.options import ExportOptions
from stages.lib.estimates import weight_bytes
from stages.lib.request import Request
from stages.tasks import MIB, Task

STREAMING_MEMORY = 600 * MIB


def tasks(request: Request) -> list[Task]:
    tasks = []
    for graph in request.graphs:
        precision = request.precision_of(graph).exported_as
        slots = (
            graph.keeps_state and request.target.takes_batch_index and bool(request.config.full_batch_size)
        )
        options = ExportOptions(
            target=request.target_name,
            precision=precision,
            slots=slots,
            vision=request.facts.vision,
            original_context=request.facts.original_context,
        )
        disk = weight_bytes(request, graph, precision)
        memory = min(disk, STREAMING_MEMORY) + 200 * MIB
        unread = () if graph.is_quantised else ("overrides",)
        tasks.append(
            Task(options, graph.name, disk, memory, unread=unread, code=request.target_code("export"))
        )
    return tasks
