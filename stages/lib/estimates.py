"""Calculates the sizes that a request implies from the model's facts."""

from stages.lib.parts import Graph
from stages.lib.quantize.precision import Precision
from stages.lib.request import Request
from stages.lib.runtime.state.budget import default_budget

FP32 = 4


def state_bytes(request: Request) -> int:
    """Return the bytes of every slot's keys, values and recurrent state, in float32."""
    sizes, shapes = request.facts.sizes, request.shapes
    rows = shapes.slots
    return rows * (sizes.kv_per_token * shapes.ctx_len + sizes.recurrent_state) * FP32


def device_bytes(request: Request) -> tuple[int, int]:
    """Return the bytes that the programs' weights, and their state, take where they run."""
    if sizings := request.sizings:
        weights, state = zip(*(sizing.on_all_devices for sizing in sizings), strict=True)
        return sum(weights), sum(state)
    stored = sum(weight_bytes(request, each.part.graph, each.precision) for each in request.programs)
    return stored, state_bytes(request) * len(request.stateful_parts)


def compiled_weight_bytes(request: Request) -> int:
    """Return the bytes of one copy of each graph's weights, as its compiled program holds them."""
    on_devices = {sizing.part: sizing.on_all_devices[0] for sizing in request.sizings}
    sizes = {
        each.part.graph: on_devices.get(each.part.name)
        or weight_bytes(request, each.part.graph, each.precision)
        for each in request.programs
    }
    return sum(sizes.values())


def token_capacity(request: Request) -> int:
    """Return how many tokens fit at once. On this host that is 0, if not even one whole request does."""
    sizes, shapes = request.facts.sizes, request.shapes
    if request.sizings:
        return shapes.slots * shapes.ctx_len
    values = (request.run_options.state_bytes or default_budget(device_bytes(request)[0])) // FP32
    whole, rest = divmod(values, max(sizes.kv_per_token * shapes.ctx_len + sizes.recurrent_state, 1))
    further = max(rest - sizes.recurrent_state, 0) // max(sizes.kv_per_token, 1) if whole else 0
    return min(whole * shapes.ctx_len + further, shapes.slots * shapes.ctx_len)


def weight_bytes(request: Request, graph: Graph, precision: Precision) -> int:
    """Return the bytes of one graph's weights at a precision."""
    sizes = request.facts.sizes
    count = sizes.vision_parameters if graph.is_tower else sizes.parameters
    count += sizes.head_parameters if graph.draft_head else 0
    return round(count * precision.bytes_per_weight)
