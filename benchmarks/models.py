"""Build and validate a miniature of every causal-LM type in transformers, and write the table of results.

python -m benchmarks.models [TYPE ...]

With no types, docs/models.md is rewritten below its marker. The exit status is 1 if a program was built
and then failed: a type that cannot be built right must be refused before that.
"""

import argparse
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import pipeline

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MARKER = "<!-- `make models` writes everything below this line. -->\n"
TARGETS = ("cpu", "ai100")
# Chunks are shorter than a miniature's sliding window, and the context is several times as long.
SHAPES = ("batch_size=2", "prefill_seq_len=16", "ctx_len=256")


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["validated", "refused", "failed"]
    detail: str
    """The largest error of a logit if the type validated, and otherwise the cause."""


Row = Mapping[str, Outcome]


def try_type(model_type: str) -> Row:
    with TemporaryDirectory(prefix="models-") as cache:
        overrides = (
            f"model.miniature={model_type}",
            *SHAPES,
            f"hw={','.join(TARGETS)}",
            f"cache.dir='{cache}'",
        )
        builds = pipeline.build(overrides, multirun=True).builds
    return {target: _outcome(model_type, build) for target, build in zip(TARGETS, builds, strict=True)}


def _outcome(model_type: str, build: pipeline.Build) -> Outcome:
    if build.ok and build.validation:
        return Outcome("validated", f"{build.validation['max_error']:.0e}")
    cause = re.sub(r"^Model type \S+ cannot be built: | \(in \S+, \S+\)| See docs/.*", "", str(build.error))
    cause = re.sub(r"(?<=does not shrink) \(.*\)", "", cause)
    cause = re.sub(rf"^{re.escape(model_type)} ", "it ", " ".join(cause.split()))
    verdict = "refused" if isinstance(build.failure, pipeline.InputError) else "failed"
    return Outcome(verdict, cause[0].upper() + cause[1:])


def render(rows: Mapping[str, Row]) -> str:
    built = {name: row for name, row in rows.items() if any(o.verdict != "refused" for o in row.values())}
    refused = defaultdict(list)
    for name, row in rows.items():
        if name not in built:
            refused[row[TARGETS[0]].detail].append(f"`{name}`")
    counts = (f"{sum(row[t].verdict == 'validated' for row in rows.values())} on `{t}`" for t in TARGETS)
    lines = [
        "## Results",
        "",
        f"Of the {len(rows)} causal-LM types in transformers {version('transformers')}, miniatures validate "
        f"for {' and '.join(counts)}.",
        f"Both targets' graphs ran on ONNX Runtime {version('onnxruntime')}, with `{' '.join(SHAPES)}`.",
        "A figure is the `max_error` of the validation report. A real checkpoint may still be refused if its",
        "config turns on more than its miniature's does, such as ALiBi in `falcon` or experts in `gemma4`.",
        "",
        *_table(
            ["Model type", *TARGETS], [[f"`{n}`", *map(_cell, row.values())] for n, row in built.items()]
        ),
        "",
        "### Refused",
        "",
        *_table(["Cause", "Model types"], [[cause, ", ".join(refused[cause])] for cause in sorted(refused)]),
    ]
    return "\n".join(lines) + "\n"


def _cell(outcome: Outcome) -> str:
    return f"{outcome.verdict}: {outcome.detail}"


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    escaped = ([cell.replace("|", r"\|") for cell in row] for row in [header, ["---"] * len(header), *rows])
    return [f"| {' | '.join(row)} |" for row in escaped]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("types", nargs="*", help="try only these, and leave the page alone")
    chosen = parser.parse_args().types
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # Miniatures are too small to share out.
    rows = {}
    for model_type in chosen or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        rows[model_type] = try_type(model_type)
        print(model_type, *dict.fromkeys(map(_cell, rows[model_type].values())), sep=" | ", flush=True)
    if not chosen:
        PAGE.write_text(f"{PAGE.read_text('utf-8').partition(MARKER)[0]}{MARKER}\n{render(rows)}", "utf-8")
    sys.exit(any(outcome.verdict == "failed" for row in rows.values() for outcome in row.values()))


if __name__ == "__main__":
    main()
