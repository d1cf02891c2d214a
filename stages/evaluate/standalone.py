"""Evaluates a program that has left its checkpoint and its cache behind, such as a pack."""

from typing import Any

from stages.errors import InputError
from stages.evaluate.measuring import open_program
from stages.evaluate.options import RunsOn
from stages.evaluate.report import judge
from stages.evaluate.settings import GENERATION_KEYS, EvaluateSettings
from stages.evaluate.tasks import check_harness, data_file, suite_of, text_options
from stages.evaluate.text import measure_text
from stages.evaluate.windows import cut_text
from stages.lib.runtime.bundle import Bundle
from stages.progress import Progress


def evaluate(
    bundle: Bundle, device: RunsOn, settings: EvaluateSettings, progress: Progress
) -> dict[str, Any]:
    """Return the evaluate stage's report, less what compares the program with the original weights."""
    for key in ("max_kl", "min_top1"):
        if getattr(settings, key) is not None:
            raise InputError(
                f"evaluate.{key} compares with the original weights, which --program lacks. "
                "Use evaluate.max_perplexity, or name the model in place of --program."
            )
    settings.refuse_others(GENERATION_KEYS, "generate")
    path, figures, scores = data_file(settings), None, None
    if settings.tasks:
        check_harness()
    with open_program(bundle, device, progress) as program:
        if path:
            options = text_options(settings, program.ctx_len)
            windows = cut_text(path, program.codec, program.vocab_size, options, progress)
            figures = measure_text(program, windows, None, progress)
        if settings.tasks:
            with progress.task("Loading lm-evaluation-harness"):
                from stages.evaluate.harness import measure_tasks
            scores = measure_tasks(program, suite_of(settings), progress)
    return judge(figures, scores, settings.budgets, "Build it in a wider precision")
