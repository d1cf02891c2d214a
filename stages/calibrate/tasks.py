"""What calibration is asked to do for a request, and roughly what that costs."""

from functools import partial
from pathlib import Path

from stages.calibrate.options import CalibrateOptions, SurveyOptions
from stages.calibrate.settings import QuantizeSettings
from stages.errors import InputError
from stages.lib.corpus import read_documents
from stages.lib.estimates import FP32, weight_bytes
from stages.lib.parts import Graph
from stages.lib.request import Request
from stages.tasks import MIB, TORCH_MEMORY, Task

_WORKING_MEMORY = 1024 * MIB


def survey_tasks(request: Request) -> list[Task]:
    if not (settings := _settings(request)):
        return []
    sizes, file = request.facts.sizes, settings.file
    resident = sizes.largest_layer + sizes.embedding * (1 if sizes.tied else 2) + sizes.vision_parameters
    return [
        Task(
            SurveyOptions(settings.tokens),
            disk=2 * sizes.parameters,
            memory=TORCH_MEMORY + _WORKING_MEMORY + resident * FP32,
            otherwise=(_graph(request).name,),
            check=partial(_check_text, file) if file else None,
            files={f"text{file.suffix.lower()}": file} if file else None,  # The suffix says how it is read.
        )
    ]


def tasks(request: Request) -> list[Task]:
    if not (settings := _settings(request)):
        return []
    return [
        Task(
            CalibrateOptions(
                request.target_name, request.precision, _graph(request).name, settings.max_bytes
            ),
            disk=settings.max_bytes or weight_bytes(request, _graph(request), request.precision),
            memory=TORCH_MEMORY + _WORKING_MEMORY,
            code=request.target_code("export"),
        )
    ]


def _graph(request: Request) -> Graph:
    """Return the graph that is calibrated, which is the one that predicts text."""
    return request.stateful_parts[0].graph


def _settings(request: Request) -> QuantizeSettings | None:
    """Return the settings, or None if they ask for no calibration."""
    settings = request.section("quantize", QuantizeSettings)
    if not settings.calibrates:
        return None
    request.require_generation("Calibration")
    if not request.precision.quantises:
        offered = [f"precision={each}" for each in request.target.precisions if each.quantises]
        remedy = f"Add {' or '.join(offered)}" if offered else f"{request.target_name} has none, so remove it"
        key = "calibration" if settings.calibration else "max_size"
        raise InputError(f"quantize.{key} needs integer weights, not {request.precision}. {remedy}.")
    return settings


def _check_text(file: Path) -> None:
    read_documents(file)
