"""The `validate` section of the config says how strictly and in how much memory a program is judged."""

from dataclasses import dataclass

from stages.errors import InputError
from stages.lib.ir.forms import ContextForms
from stages.lib.probes.memory import needs_layerwise, prefers_layerwise
from stages.lib.request import Request

_SHARED_WINDOW = 2048
"""A window up to this length is crossed whatever `ctx_len` is, so that a sweep shares one reference."""
_ESSAY_REACH = 256
"""The essay, which every reference has, goes past this position."""


@dataclass(frozen=True)
class ValidateSettings:
    """These keys steer validation, which compares each program with unmodified transformers."""

    max_kl: float | None = None
    """The build fails if its precision costs more accuracy than this.

    The cost is the KL divergence from the original's predictions, in nats per token. Null is the precision's
    own budget, which only warns.
    """
    layerwise: bool | None = None
    """True holds one layer at a time in memory, and false the whole model.

    Null goes by layers where the float32 weights would take over 3 GiB, or a quarter of the machine's memory.
    """
    max_boundary: int = 4096
    """Validation crosses the boundaries in the context up to this position.

    A boundary is where a program changes its ways, such as the end of a sliding window. One that lies further
    gets a warning, since the host would have to run so many tokens.
    """
    random_weights: bool = False
    """True accepts a model that predicts text no better than chance.

    Miniatures, models that `model.layers` cuts, and checkpoints with no tokenizer do not need it.
    """

    def __post_init__(self) -> None:
        if self.max_kl is not None and self.max_kl < 0:
            raise InputError(f"validate.max_kl is {self.max_kl}. Give 0 or more.")
        if self.max_boundary < 0:
            raise InputError(f"validate.max_boundary is {self.max_boundary}. Give 0 or more.")


def is_layerwise(request: Request) -> bool:
    """Return whether the model is compared one layer at a time, which bounds the memory."""
    if (asked := request.section("validate", ValidateSettings).layerwise) is not None:
        return asked
    return prefers_layerwise(request.facts)


def may_run_whole(request: Request) -> bool:
    """Return whether comparing one layer at a time is only our own choice, to save memory."""
    is_asked = request.section("validate", ValidateSettings).layerwise is not None
    return not is_asked and is_layerwise(request) and not needs_layerwise(request.facts)


def boundaries(request: Request) -> dict[str, int]:
    """Return the positions within the context at which a program changes its ways, by their description."""
    found = {f"the sliding window of {window}": window for window in request.facts.windows}
    if original := request.facts.original_context:
        found[f"LongRoPE's original context of {original}"] = original
    for context in _contexts(request):
        found |= context.boundaries()
    return {what: position for what, position in found.items() if position < request.shapes.ctx_len - 1}


def boundaries_to_probe(request: Request) -> tuple[int, ...]:
    """Return the positions that a probe must decode across. They depend on the shapes as little as can be."""
    limit, windows = request.section("validate", ValidateSettings).max_boundary, request.facts.windows
    own = {at for at in boundaries(request).values() if at <= limit}
    stops = own & {
        *windows,
        request.facts.original_context,
        *(at for context in _contexts(request) for at in context.comp_ctx_lengths),
    }
    stops |= {window for window in windows if window <= min(limit, _SHARED_WINDOW)}
    # An attention block's length follows ctx_len, and it is enough to get past it.
    if (furthest := max(own, default=0)) > max([_ESSAY_REACH, *stops]):
        stops.add(furthest)
    return tuple(sorted(stops))


def _contexts(request: Request) -> list[ContextForms]:
    return [options.forms.context for options in request.programs if options.forms]


def resident_weights(request: Request) -> int:
    """Return how many weights the comparison holds in memory at once."""
    sizes = request.facts.sizes
    language = max(sizes.largest_layer, sizes.embedding) if is_layerwise(request) else sizes.parameters
    return language + sizes.vision_parameters
