"""What each built-in stage is asked to do for a request, and roughly what that costs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from pipeline.graph.request import Request
from stages.compile.options import CompileOptions
from stages.export.options import ExportOptions
from stages.load.options import LoadOptions
from stages.precision import PRECISIONS
from stages.reference.options import ReferenceOptions
from stages.transform.options import TransformOptions
from stages.validate.options import ValidateOptions

MIB = 2**20
FP32 = 4
TORCH_MEMORY = 700 * MIB
"""A process that has imported torch and transformers."""
STREAMING_MEMORY = 600 * MIB


@dataclass(frozen=True)
class Task:
    """One run of a stage."""

    options: Any
    """A frozen dataclass. A field with `compare=False` is outside the key."""
    part: str | None = None
    disk: int = MIB
    memory: int = TORCH_MEMORY
    resource: str | None = None
    """What a Ray node must declare to be given the task."""
    exclusive: bool = False
    """Whether it needs that resource to itself, as with a card."""
    check: Callable[[], None] | None = None
    """Raises if the task cannot succeed. Called before any long work, unless the artifact exists."""


def load(request: Request) -> list[Task]:
    model = request.config.model
    return [Task(LoadOptions(layers=model.layers, vision=model.vision))]


def transform(request: Request) -> list[Task]:
    vision = request.facts.vision is not None
    return [Task(TransformOptions(part=part, vision=vision), part) for part in _halves(request)]


def export(request: Request) -> list[Task]:
    tasks = []
    for part in _halves(request):
        precision = PRECISIONS[_precision(request, part)].exported_as
        slots = (
            part == "lang" and request.target.TARGET.static_shapes and bool(request.config.full_batch_size)
        )
        options = ExportOptions(
            target=request.target_name, precision=precision, slots=slots, vision=request.facts.vision
        )
        disk = _weight_bytes(request, part, precision)
        tasks.append(Task(options, part, disk=disk, memory=min(disk, STREAMING_MEMORY) + 200 * MIB))
    return tasks


def compile(request: Request) -> list[Task]:
    tasks = []
    for part in (*request.language_parts, *_halves(request)[1:]):
        options = compile_options(request, part)
        has_compiler = getattr(options.hardware, "sdk_version", None) is not None
        binary = _weight_bytes(request, part, options.precision) if has_compiler else 0
        resource = f"{request.target_name}_sdk" if has_compiler else None
        check = partial(request.target.check_fit, request.facts, options)
        tasks.append(Task(options, part, binary + MIB, 2 * binary + 200 * MIB, resource, check=check))
    return tasks


def compile_options(request: Request, part: str) -> CompileOptions:
    return CompileOptions(
        target=request.target_name,
        part=part,
        precision=_precision(request, part),
        hardware=request.target.resolve(request.config.hw, part),
        shapes=None if part == "vision" else request.shapes,
        image_sizes=request.image_sizes,
    )


def reference(request: Request) -> list[Task]:
    options = ReferenceOptions(request.precision, request.image_sizes, layerwise=_layerwise(request))
    logits = 256 * request.facts.vocab_size * FP32
    return [Task(options, disk=logits, memory=TORCH_MEMORY + _resident_weights(request) * FP32)]


def validate(request: Request) -> list[Task]:
    budget = request.config.validate.max_kl
    options = ValidateOptions(
        max_kl=PRECISIONS[request.precision].kl_budget if budget is None else budget,
        card=request.card,
        has_fp32_nodes=any(getattr(task.options.hardware, "fp32_nodes", ()) for task in compile(request)),
        run=request.run_options,
    )
    memory = 200 * MIB + _resident_weights(request) * FP32 + state_bytes(request)
    card = request.card and f"{request.target_name}_card"
    return [Task(options, memory=memory, resource=card, exclusive=bool(card))]


def state_bytes(request: Request) -> int:
    """Keys, values and recurrent state of every row, in fp32."""
    sizes, shapes = request.facts.sizes, request.shapes
    rows = shapes.slots
    return rows * (sizes.kv_per_token * shapes.ctx_len + sizes.recurrent_state) * FP32


def device_bytes(request: Request) -> tuple[int, int]:
    """What the programs' weights, and their state, take where they run."""
    parts = (*request.language_parts, *_halves(request)[1:])
    if measure := getattr(request.target, "device_bytes", None):
        weights, state = zip(
            *(measure(request.facts, compile_options(request, p)) for p in parts), strict=True
        )
        return sum(weights), sum(state)
    stored = sum(_weight_bytes(request, part, _precision(request, part)) for part in parts)
    return stored, state_bytes(request) * len(request.language_parts)


def _halves(request: Request) -> tuple[str, ...]:
    return ("lang", "vision") if request.facts.vision else ("lang",)


def _precision(request: Request, part: str) -> str:
    return PRECISIONS[request.precision].vision if part == "vision" else request.precision


def _weight_bytes(request: Request, part: str, precision: str) -> int:
    sizes = request.facts.sizes
    count = sizes.vision_parameters if part == "vision" else sizes.parameters
    return round(count * PRECISIONS[precision].bytes_per_weight)


def _layerwise(request: Request) -> bool:
    if (asked := request.config.validate.layerwise) is not None:
        return asked
    from stages.validate.memory import needs_layerwise

    return needs_layerwise(request.facts)


def _resident_weights(request: Request) -> int:
    sizes = request.facts.sizes
    language = max(sizes.largest_layer, sizes.embedding) if _layerwise(request) else sizes.parameters
    return language + sizes.vision_parameters
