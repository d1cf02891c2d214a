"""What the validate stage is asked to do for a request, and roughly what that costs."""

from stages.lib.estimates import FP32, state_bytes
from stages.lib.probes.options import ValidateOptions
from stages.lib.request import Request
from stages.tasks import TORCH_MEMORY, Task
from stages.validate.settings import (
    ValidateSettings,
    boundaries,
    boundaries_to_probe,
    may_run_whole,
    resident_weights,
)

_COPIES_OF_SCORES = 8
"""This is what ONNX Runtime was measured to hold of a layer's scores, with their masks and softmax."""


def tasks(request: Request) -> list[Task]:
    settings = request.section("validate", ValidateSettings)
    budget, programs = settings.max_kl, request.programs
    if budget is not None:
        request.require_generation("validate.max_kl")
    options = ValidateOptions(
        use=request.use_name,
        target=request.target_name,
        max_kl=request.precision.kl_budget if budget is None else budget,
        is_users_budget=budget is not None,
        boundaries=tuple(boundaries(request).items()),
        may_run_whole=may_run_whole(request),
        card=request.card,
        kernels=request.kernels.identity,
        emulated_runs=None if request.card else request.target.emulated_runs(request.facts, programs),
        narrow_floats=request.target.narrow_floats(programs),
        overflow_cause=request.target.overflow_cause(programs),
        random_weights=settings.random_weights,
        remedy=request.accuracy_remedy,
        run=request.run_options,
    )
    # A process that has run the reference keeps torch.
    memory = (
        TORCH_MEMORY + resident_weights(request) * FP32 + state_bytes(request) + _attention_bytes(request)
    )
    card = request.target.card_resource if request.card else None
    home = (request.stateful_parts or request.parts)[-1]  # Its folder holds the report.
    code = request.target_code("validate") | request.use.code_of("validate")
    return [
        Task(options, memory=memory, resource=card, exclusive=bool(card), otherwise=(home.name,), code=code)
    ]


def adapter_tasks(request: Request) -> list[Task]:
    return tasks(request) if request.adapters else []


def _attention_bytes(request: Request) -> int:
    """Return the memory of attention's scores, on a target that scores all of the cache that it reads."""
    if not (request.target.scores_whole_cache and request.stateful_parts):
        return 0
    shapes, forms = request.shapes, request.programs[0].forms
    furthest = max(boundaries_to_probe(request), default=0)
    lengths = forms.context.comp_ctx_lengths if forms else ()
    read = next((length for length in lengths if length > furthest), shapes.ctx_len)
    rows = 1 if shapes.full_batch_size else shapes.batch_size
    return _COPIES_OF_SCORES * rows * request.facts.layout.heads * shapes.prefill_seq_len * read * FP32
