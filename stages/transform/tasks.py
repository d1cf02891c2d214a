"""What the transform stage is asked to do for a request, and roughly what that costs."""

from stages.lib.request import Request
from stages.tasks import Task
from stages.transform.options import TransformOptions


def tasks(request: Request) -> list[Task]:
    vision = request.facts.vision
    tile = vision.tile if vision else None
    return [Task(TransformOptions(part, vision is not None, tile), part) for part in request.graph_parts]
