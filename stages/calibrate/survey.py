"""The first step of calibration runs the original model over a text, and measures each of its matrices."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from stages.calibrate.candidates import can_be_quantised, candidates
from stages.calibrate.feedback import Feedback
from stages.calibrate.findings import FEEDBACK_DATA, WeightFinding, WeightFindings
from stages.calibrate.gradients import Backpropagation
from stages.calibrate.observer import Observer
from stages.calibrate.options import SurveyOptions
from stages.calibrate.sampling import sample_tokens
from stages.calibrate.statistics import Statistics
from stages.calibrate.text import WINDOW, cut, file_tokens
from stages.errors import InputError
from stages.lib.ir.weight_spec import WeightSpec, WeightSpecs
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.facts import ModelFacts
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.thread_pools import considerate_threads
from stages.progress import Progress

FEWEST_TOKENS = 32
"""A matrix that saw fewer is rounded to nearest."""
_BATCH_TOKENS, _BATCH_LOGITS = 1024, 1 << 26
_CAUTION_WITH_A_FILE = 4
"""A file's tokens are far more alike than sampled ones, so rounding is fitted to them less closely."""


@considerate_threads()
def run(
    out: Path,
    options: SurveyOptions,
    progress: Progress,
    *,
    graph: Path,
    model: Path,
    checkpoint: Checkpoint,
    files: Mapping[str, Path] | None = None,
) -> None:
    """Write the findings and each matrix's feedback. Without `files`, the model samples the text."""
    facts, file = ModelFacts.read(model), next(iter((files or {}).values()), None)
    with progress.task("Loading transformers' model"):
        original = ReferenceModel(model, checkpoint, progress, layerwise=True)
        if original.network._supports_sdpa:
            original.network.set_attn_implementation("sdpa")
    windows = _windows(original, _codec(model, file), file, facts, options.tokens, out, progress)
    rows = min(_BATCH_TOKENS, _BATCH_LOGITS // facts.vocab_size) // windows.shape[1]
    passes = Backpropagation(original, windows.split(max(1, rows)), out)
    observer = Observer(original.network, filter(can_be_quantised, WeightSpecs.read(graph).weights))
    with (out / FEEDBACK_DATA).open("wb") as data, progress.task("Measuring layers", passes.steps) as advance:
        notebook = _Notebook(data, windows.numel(), _CAUTION_WITH_A_FILE if file else 1)

        def finish(module: torch.nn.Module) -> None:
            for observation in observer.take(module):
                notebook.add(*observation)

        passes.run(observer, finish, advance)
    WeightFindings(windows.numel(), file is None, notebook.findings()).write(out)


def _codec(model: Path, file: Path | None) -> TextCodec | None:
    """Return the checkpoint's tokenizer. A model can sample its own text without one."""
    try:
        (codec := TextCodec(model)).load()
        return codec
    except InputError as error:
        if file is None:
            return None
        raise InputError(
            f"The checkpoint has no tokenizer that can read {file}. Give quantize.calibration=self."
        ) from error


def _windows(
    original: ReferenceModel,
    codec: TextCodec | None,
    file: Path | None,
    facts: ModelFacts,
    wanted: int,
    scratch: Path,
    progress: Progress,
) -> torch.Tensor:
    length = min(WINDOW, facts.max_context or WINDOW)
    if file is None or codec is None:
        return cut(sample_tokens(original, codec, wanted, length, scratch, progress), length)
    windows = file_tokens(file, codec, wanted, length)
    if codec.opening:
        windows[:, 0] = codec.opening[0]
    if windows.numel() < wanted // 2:
        progress.note(
            f"Warning: {file} gives only {windows.numel()} tokens. Calibration does better on {wanted}."
        )
    return windows


class _Notebook:
    """Writes each matrix's feedback as it is measured, and adds up the losses of a weight's experts."""

    def __init__(self, data: BinaryIO, tokens: int, caution: float) -> None:
        self._data, self._tokens, self._caution = data, tokens, caution
        self._losses: dict[WeightSpec, list[list[float]]] = defaultdict(list)
        self._offsets: dict[WeightSpec, list[int | None]] = defaultdict(list)

    def add(self, spec: WeightSpec, matrix: torch.Tensor, statistics: Statistics) -> None:
        if not statistics.energies.isfinite().all():
            raise InputError(
                f"The original model gives NaN or infinity around {spec.parameters[0]}, so it cannot be "
                "calibrated. Check the checkpoint with precision=fp32."
            )
        hessian = statistics.hessian(self._caution) if statistics.tokens >= FEWEST_TOKENS else None
        feedback = None if hessian is None else Feedback.of(hessian)
        costs = feedback.costs if feedback else statistics.energies.contiguous()
        self._losses[spec].append(statistics.losses(matrix, costs, candidates(spec.shape[-1])))
        self._offsets[spec].append(feedback.append(self._data) if feedback else None)

    def findings(self) -> tuple[WeightFinding, ...]:
        return tuple(map(self._finding, self._losses))

    def _finding(self, spec: WeightSpec) -> WeightFinding:
        losses = (np.sum(self._losses[spec], axis=0) / self._tokens).tolist()
        return WeightFinding(
            spec, tuple(zip(candidates(spec.shape[-1]), losses, strict=True)), tuple(self._offsets[spec])
        )
