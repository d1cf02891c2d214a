"""What the reference stage is asked to do for a request, and roughly what that costs."""

from stages.lib.estimates import FP32
from stages.lib.request import Request
from stages.reference.options import ReferenceOptions
from stages.tasks import TORCH_MEMORY, Task
from stages.validate.settings import is_layerwise, resident_weights


def tasks(request: Request) -> list[Task]:
    options = ReferenceOptions(request.precision, request.image_sizes, layerwise=is_layerwise(request))
    logits = 256 * request.facts.vocab_size * FP32
    memory = TORCH_MEMORY + resident_weights(request) * FP32
    return [
        Task(options, disk=logits, memory=memory, unread=() if request.precision.rounds else ("exports",))
    ]
