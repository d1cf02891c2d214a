"""What the load stage is asked to do for a request, and roughly what that costs."""

from stages.lib.request import Request
from stages.load.options import LoadOptions
from stages.tasks import Task


def tasks(request: Request) -> list[Task]:
    model = request.config.model
    return [Task(LoadOptions(layers=model.layers, vision=model.vision, split_images=model.split_images))]
