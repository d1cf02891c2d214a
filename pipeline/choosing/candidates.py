"""Lists the ways to build a model, with what can be calculated of each before it is built."""

import math
from collections.abc import Iterator
from dataclasses import replace

from pipeline.building.trying import calculated_speed, can_be_timed
from pipeline.choosing.search import SLACK, Candidate
from pipeline.choosing.trials import Trials
from stages.calibrate.footprint import Footprint
from stages.calibrate.settings import QuantizeSettings
from stages.errors import InputError
from stages.lib.estimates import compiled_weight_bytes
from stages.lib.quantize.precision import Precision
from stages.lib.request import Request
from stages.lib.sizes import format_sizes, parse_size, size_unit

CALIBRATED_SIZES = 5


def list_candidates(trials: Trials, footprint: Footprint) -> list[Candidate]:
    """Return the candidates, the largest first. A key that the user has set is the same in all."""
    request = trials.request
    offered = request.target.precisions_for(request.target_settings)
    sizes = {each: _size(trials.request_for(trials.overrides_for(each)), footprint) for each in offered}
    plain = [Candidate(each, size) for each, size in sizes.items() if _is_allowed(each, request)]
    if request.section("quantize", QuantizeSettings).max_size:
        plain = []
    candidates = []
    for base in (*plain, *_calibrated(trials, footprint, sizes)):
        candidates.append(_completed(base, trials, sizes))
        if trials.has_speed_limit or base.error:
            options = (key for key in request.target.lossy_options if trials.may_turn_on(key))
            others = (Candidate(base.precision, base.size, base.max_size, (key,)) for key in options)
            candidates += [_completed(other, trials, sizes) for other in others]
    if not candidates:
        raise InputError(
            f"quantize.max_size needs integer weights, not {request.precision}. Remove one of the two."
        )
    return sorted(candidates, key=lambda each: -each.size)


def _is_allowed(precision: Precision, request: Request) -> bool:
    return request.config.precision is None or precision == request.precision


def _size(request: Request, footprint: Footprint) -> int:
    is_exported = request.precision.exported_as == request.precision
    return footprint.plain(request) if is_exported else compiled_weight_bytes(request)


def _calibrated(trials: Trials, footprint: Footprint, sizes: dict[Precision, int]) -> Iterator[Candidate]:
    """With calibration, `precision` only sets validation's budget. So the narrowest serves every size."""
    request = trials.request
    integers = (each for each in sizes if each.quantises and _is_allowed(each, request))
    if (precision := min(integers, key=sizes.__getitem__, default=None)) is None:
        return
    if fixed := request.section("quantize", QuantizeSettings).max_size:
        yield Candidate(precision, parse_size(fixed), "".join(fixed.split()))
    elif trials.settings.calibrate:
        least = footprint.least(trials.request_for(trials.overrides_for(precision)))
        for text in _ladder(least, sizes, trials.settings.max_size):
            yield Candidate(precision, parse_size(text), text)


def _ladder(least: int, sizes: dict[Precision, int], limit: str | None) -> list[str]:
    """Return even steps from the least size to that of the widest precision under 16 bits, and the limit.

    The steps do not depend on the limits, so that a search with other limits finds them in the cache.
    """
    top = max(least, *(size for precision, size in sizes.items() if not precision.keeps_floats))
    steps = (least + (top - least) * step / (CALIBRATED_SIZES - 1) for step in range(CALIBRATED_SIZES))
    texts = list(dict.fromkeys(map(_rounded_up, steps)))
    floats = min((size for precision, size in sizes.items() if precision.keeps_floats), default=math.inf)
    if limit and least <= (most := parse_size(limit)) < floats:
        # A step just under the limit would differ from it by less than the loss can be measured.
        texts = [text for text in texts if not SLACK * most <= parse_size(text) <= most]
        texts.append("".join(limit.split()))
    return texts


def _rounded_up(size: float) -> str:
    """Write a size with three digits, as a value of `quantize.max_size`."""
    grain = 10 ** max(math.floor(math.log10(size)) - 2, 0)
    unit, scale = size_unit(size)
    return f"{math.ceil(size / grain) * grain / scale:g}{unit}"


def _completed(candidate: Candidate, trials: Trials, sizes: dict[Precision, int]) -> Candidate:
    """Give the candidate its overrides, and whatever its target calculates of it."""
    candidate.overrides = trials.overrides_for(candidate.precision, candidate.max_size, candidate.options)
    request = trials.request_for(candidate.overrides)
    try:
        sizings = request.sizings
    except InputError as error:
        candidate.error = str(error)
        return candidate
    # A target calculates from the precision alone, and knows nothing of a calibrated size.
    growth = max(candidate.size / sizes[candidate.precision], 1)
    for sizing in (replace(each, weights_bytes=round(each.weights_bytes * growth)) for each in sizings):
        if not sizing.holds_weights_and_state:
            needed, room = format_sizes(sizing.weights_bytes + sizing.state_bytes, sizing.capacity_bytes or 0)
            candidate.error = f"Its weights and state take {needed} of a device that has {room}."
    if not can_be_timed(request) and (speed := calculated_speed(request, trials.prompt_tokens)):
        ttft, rate = speed.ttft_s * growth, speed.tokens_per_s / growth
        candidate.speed = replace(speed, ttft_s=ttft, tokens_per_s=rate)
    return candidate
