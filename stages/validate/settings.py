"""The `validate` section of the config says how strictly and in how much memory a program is judged."""

from dataclasses import dataclass

from stages.errors import InputError
from stages.lib.probes.memory import needs_layerwise, prefers_layerwise
from stages.lib.request import Request


@dataclass(frozen=True)
class ValidateSettings:
    max_kl: float | None = None
    layerwise: bool | None = None

    def __post_init__(self) -> None:
        if self.max_kl is not None and self.max_kl < 0:
            raise InputError(f"validate.max_kl is {self.max_kl}. Give 0 or more.")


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
    return {what: position for what, position in found.items() if position < request.shapes.ctx_len - 1}


def resident_weights(request: Request) -> int:
    """Return how many weights the comparison holds in memory at once."""
    sizes = request.facts.sizes
    language = max(sizes.largest_layer, sizes.embedding) if is_layerwise(request) else sizes.parameters
    return language + sizes.vision_parameters
