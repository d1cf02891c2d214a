"""What the validate stage is asked to do for a request, and roughly what that costs."""

from stages.lib.estimates import FP32, state_bytes
from stages.lib.request import Request
from stages.tasks import MIB, Task
from stages.validate.options import ValidateOptions
from stages.validate.settings import ValidateSettings, boundaries, may_run_whole, resident_weights


def tasks(request: Request) -> list[Task]:
    budget = request.section("validate", ValidateSettings).max_kl
    options = ValidateOptions(
        target=request.target_name,
        max_kl=request.precision.kl_budget if budget is None else budget,
        is_users_budget=budget is not None,
        boundaries=tuple(boundaries(request).items()),
        may_run_whole=may_run_whole(request),
        card=request.card,
        narrow_floats=request.target.narrow_floats(
            [request.compile_options(part) for part in request.program_parts]
        ),
        run=request.run_options,
    )
    memory = 200 * MIB + resident_weights(request) * FP32 + state_bytes(request)
    card = request.target.card_resource if request.card else None
    return [
        Task(
            options, memory=memory, resource=card, exclusive=bool(card), code=request.target_code("validate")
        )
    ]
