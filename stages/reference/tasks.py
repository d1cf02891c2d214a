"""What the reference stage is asked to do for a request, and roughly what that costs."""

from dataclasses import replace

from stages.lib.estimates import FP32
from stages.lib.probes.options import ReferenceOptions
from stages.lib.request import Request
from stages.tasks import TORCH_MEMORY, Task
from stages.validate.settings import boundaries_to_probe, is_layerwise, resident_weights

_MINIATURE = 10_000_000
"""No model with fewer parameters than this has learnt enough for the cost of a precision to mean much."""


def tasks(request: Request) -> list[Task]:
    options = ReferenceOptions(
        request.use_name,
        request.precision.exported_as,
        request.image_sizes,
        layerwise=is_layerwise(request),
        boundaries=boundaries_to_probe(request),
        is_tiny=request.facts.sizes.parameters < _MINIATURE,
        has_draft_head=any(graph.draft_head for graph in request.graphs),
    )
    logits = 256 * request.facts.vocab_size * FP32
    mask = max(options.boundaries, default=0) ** 2 * FP32
    memory = TORCH_MEMORY + resident_weights(request) * FP32 + mask
    return [Task(options, disk=logits, memory=memory, code=request.use.code_of("reference"))]


def adapter_tasks(request: Request) -> list[Task]:
    (base,) = tasks(request)
    options = ReferenceOptions(
        request.use_name, request.precision.exported_as, layerwise=is_layerwise(request)
    )
    return [replace(base, options=options, part=name) for name in request.adapters]
