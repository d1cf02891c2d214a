"""What the transform stage is asked to do for a request, and roughly what that costs."""

from stages.lib.request import Request
from stages.tasks import Task
from stages.transform.options import TransformOptions


def tasks(request: Request) -> list[Task]:
    vision = request.facts.vision is not None
    return [Task(TransformOptions(part=part, vision=vision), part) for part in request.graph_parts]
