"""These two steps compare a program that embeds, reranks or classifies with the original weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from stages.errors import InputError
from stages.evaluate.figures import Agreement, finite
from stages.evaluate.options import RowsOptions, RunsOn
from stages.evaluate.settings import FIELD_KEY
from stages.lib.corpus import stream_pairs, stream_texts
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.facts import ModelFacts
from stages.lib.probes.arrays import ORIGINAL, load_arrays, save_arrays
from stages.lib.runtime.bundle import Bundle, PartFiles
from stages.lib.runtime.session import Session
from stages.lib.targets import find_target
from stages.lib.targets.inspection import Inspection
from stages.lib.thread_pools import considerate_threads
from stages.lib.uses import find_use
from stages.lib.uses.shared.program import TextProgram
from stages.lib.uses.shared.settings import TextSettings
from stages.lib.uses.shared.tokenising import TextTokeniser, Tokens, naming
from stages.lib.uses.shared.use import TextUse
from stages.progress import Progress
from stages.records import Record

_TEXTS_AT_ONCE = 64


@dataclass(frozen=True)
class _Texts(Record):
    FILE = "texts.json"
    FORMAT = 3

    tokens: list[Tokens]
    queries: list[int]
    """For pairs, the number of each one's query."""


@considerate_threads()
def run_original(
    out: Path,
    options: RowsOptions,
    progress: Progress,
    *,
    model: Path,
    checkpoint: Checkpoint,
    files: Mapping[str, Path],
) -> None:
    """Store the texts' tokens and transformers' rows for them, once for all precisions and targets."""
    from stages.lib.probes.reference_model import ReferenceModel
    from stages.lib.uses.shared.reference import expected_row

    (path,), use = files.values(), _use(model)
    (texts := _read(path, model, options, as_pairs=use.reads_pairs)).write(out)
    with progress.task("Loading transformers' model"):
        reference = ReferenceModel(
            model, checkpoint, progress, layerwise=options.layerwise, model_class=use.model_class
        )
    rows, turns = list[np.ndarray](), len(texts.tokens) * len(reference.layers)
    with progress.task("Running transformers with the original weights", turns) as advance:
        for piece in _pieces(texts.tokens):
            rows += reference.run([partial(expected_row, reference.network, text) for text in piece], advance)
    save_arrays(out, ORIGINAL, {"rows": np.stack(rows)})


def run_program(
    out: Path,
    options: RunsOn,
    progress: Progress,
    *,
    model: Path,
    programs: Mapping[str, Path],
    expected: Path,
) -> None:
    use, target, texts, rows = _use(model), find_target(options.target), _Texts.read(expected), []

    def open_session(part: PartFiles) -> Session:
        if options.simulate:
            return target.open_inspected(part, options.run, Inspection(simulate=True)).session
        return target.open_session(part, options.run)

    bundle = Bundle(model, {name: PartFiles.at(folder) for name, folder in programs.items()})
    with (
        cast(TextProgram, use.open(bundle, open_session, options.run, progress)) as program,
        progress.task("Running the program on the texts", len(texts.tokens)) as advance,
    ):
        for piece in _pieces(texts.tokens):
            rows.append(program.rows(piece))
            advance(len(piece))
    actual, original = np.concatenate(rows), load_arrays(expected, ORIGINAL)["rows"]
    figures = use.agreement(actual, original, np.array(texts.queries)) if np.isfinite(actual).all() else None
    Agreement(
        program.runner,
        texts=len(texts.tokens),
        truncated=sum(bool(text.dropped) for text in texts.tokens),
        figures=None if figures is None else {name: finite(figure) for name, figure in figures.items()},
    ).write(out)


def _use(model: Path) -> TextUse:
    return cast(TextUse, find_use(ModelFacts.read(model).use))


def _pieces(texts: list[Tokens]) -> Iterator[list[Tokens]]:
    return (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))


def _read(path: Path, model: Path, options: RowsOptions, *, as_pairs: bool) -> _Texts:
    """Blank texts are left out. Reading ends with the text that reaches `max_tokens`."""
    tokeniser, prompt = (
        TextTokeniser(model, options.max_length),
        TextSettings.of(ModelFacts.read(model)).default_prompt,
    )
    texts, numbers, total = _Texts([], []), dict[str, int](), 0
    for place, text in (stream_pairs if as_pairs else stream_texts)(path, options.field, FIELD_KEY):
        query, content = ("", text) if isinstance(text, str) else text
        if content.strip():
            with naming([place]):
                texts.tokens.extend(tokeniser.tokenise([text], prompt))
            texts.queries.append(numbers.setdefault(query, len(numbers)))
            if (total := total + len(texts.tokens[-1].ids)) >= (options.max_tokens or np.inf):
                break
    if not texts.tokens:
        raise InputError(f"{path} is empty, or all its texts are. Give a file that has text.")
    return texts
