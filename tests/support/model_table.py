"""Build and validate a miniature of every causal-LM type in transformers, and write the table of results.

python -m tests.support.model_table [TYPE ...] [--hw TARGET ...]

The table is below the marker in docs/models.md. The results of the types and targets that are tried replace
their cells as they come, and the other cells are kept. The exit status is 1 if a program was built
and then failed: a type that cannot be built right must be refused before that.
"""

import argparse
import gc
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, cast

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import pipeline
from stages.lib.runtime.bundle import PartFiles
from tests.support.uncovered import uncovered_operators

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARKER = "<!-- `make models` writes everything below this line. -->\n"
TARGETS = ("cpu", "ai100")
# Chunks are shorter than a miniature's sliding window, and the context is several times as long.
SHAPES = ("batch_size=2", "prefill_seq_len=16", "ctx_len=256")
_IMAGES = "image_sizes=[[128,192]]"
_REFUSED = "### Refused"
_UNTRIED = "not tried"

Verdict = Literal["validated", "refused", "failed"]


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str
    """The largest error of a logit if the type validated, and otherwise the cause."""


Row = dict[str, Outcome]
"""A model type's outcome on each target on which it has been tried."""


def try_type(model_type: str, targets: Sequence[str] = TARGETS) -> Row:
    with TemporaryDirectory(prefix="models-") as cache:
        overrides = (
            f"model.miniature={model_type}",
            *SHAPES,
            _IMAGES,
            f"hw={','.join(targets)}",
            f"cache.dir='{cache}'",
        )
        builds = pipeline.build(overrides, multirun=True).builds
        return {
            target: _outcome(model_type, target, build) for target, build in zip(targets, builds, strict=True)
        }


def _outcome(model_type: str, target: str, build: pipeline.Build) -> Outcome:
    if build.ok and build.validation:
        stock = _left_to_stock(build) if target == "cpu" else _left_to_the_cpu(build.validation["notes"])
        return Outcome("validated", f"{build.validation['max_error']:.0e}{stock}")
    cause = re.sub(r"^Model type \S+ cannot be built: | \(in \S+, \S+\)| See docs/.*", "", str(build.error))
    cause = re.sub(r"(?s)(?<=does not shrink) \(.*\)| Choose a wider precision.*|\sSee /.*", "", cause)
    cause = re.sub(rf"^{re.escape(model_type)} ", "it ", " ".join(cause.split()))
    verdict = "refused" if isinstance(build.failure, pipeline.InputError) else "failed"
    return Outcome(verdict, cause[0].upper() + cause[1:])


def _left_to_stock(build: pipeline.Build) -> str:
    """Name the costly operators of a `cpu` build that our kernels do not cover, in any of its programs."""
    parts = [PartFiles.at(path.parent) for path in build.programs.values() if path]
    names = sorted({name for part in parts for name in uncovered_operators(part)})
    return f"; stock {', '.join(names)}" if names else ""


def _left_to_the_cpu(notes: Sequence[str]) -> str:
    """Name the operators that a vendor's compiler did not take."""
    lists = re.findall(r"the compiler left (.*?) to the CPU", " ".join(notes))
    names = sorted({each.split()[-1] for listed in lists for each in listed.split(", ")})
    return f"; {', '.join(names)} on the CPU" if names else ""


def render(rows: Mapping[str, Row]) -> str:
    targets = list(dict.fromkeys([*TARGETS, *(target for row in rows.values() for target in row)]))
    built, refused = [], defaultdict(list)
    for name, row in sorted(rows.items()):
        if all(outcome.verdict == "refused" for outcome in row.values()):
            refused[next(iter(row.values())).detail].append(f"`{name}`")
        else:
            built.append([f"`{name}`", *(_cell(row[t]) if t in row else _UNTRIED for t in targets)])
    validated = Counter(t for row in rows.values() for t in row if row[t].verdict == "validated")
    untried = Counter(
        t for _, *cells in built for t, cell in zip(targets, cells, strict=True) if cell == _UNTRIED
    )
    *counts, last_count = (
        f"{validated[t]} on `{t}`" + f", where {untried[t]} of those below were not tried" * bool(untried[t])
        for t in targets
    )
    lines = [
        "## Results",
        "",
        f"Of the {len(rows)} causal-LM types in transformers {version('transformers')}, miniatures validate "
        f"for {', '.join(counts)} and {last_count}.",
        f"The graphs ran on ONNX Runtime {version('onnxruntime')}, with `{' '.join(SHAPES)} {_IMAGES}`.",
        "A figure is the `max_error` of the validation report. A real checkpoint may still be refused if its",
        "config turns on more than its miniature's does, such as ALiBi in `falcon` or experts in `gemma4`.",
        "After `stock` come the costly operators that [our CPU kernels](cpu.md) leave to ONNX Runtime.",
        "",
        *_table(["Model type", *targets], built),
        "",
        _REFUSED,
        "",
        *_table(["Cause", "Model types"], [[cause, ", ".join(refused[cause])] for cause in sorted(refused)]),
    ]
    return "\n".join(lines) + "\n"


def parse(results: str) -> dict[str, Row]:
    """Return the rows that `render` wrote."""
    built, refused = map(_cells, results.split(_REFUSED))
    targets = built[0][1:]
    rows = {
        name.strip("`"): {
            target: _from_cell(cell) for target, cell in zip(targets, cells, strict=True) if cell != _UNTRIED
        }
        for name, *cells in built[2:]
    }
    for cause, names in refused[2:]:
        for name in names.split(", "):
            rows[name.strip("`")] = dict.fromkeys(targets, Outcome("refused", cause))
    return rows


def _cell(outcome: Outcome) -> str:
    return f"{outcome.verdict}: {outcome.detail}"


def _from_cell(cell: str) -> Outcome:
    verdict, _, detail = cell.partition(": ")
    return Outcome(cast(Verdict, verdict), detail)


def _cells(text: str) -> list[list[str]]:
    lines = (line[2:-2] for line in text.splitlines() if line.startswith("| "))
    return [[cell.replace(r"\|", "|") for cell in line.split(" | ")] for line in lines]


def record(model_type: str, row: Row, page: Path = PAGE) -> None:
    """Put a type's new outcomes on the page, and drop the types that transformers no longer has."""
    manual, _, results = page.read_text("utf-8").partition(MARKER)
    rows = {name: old for name, old in parse(results).items() if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    rows[model_type] = rows.get(model_type, {}) | row
    page.write_text(f"{manual}{MARKER}\n{render(rows)}", "utf-8")


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    escaped = ([cell.replace("|", r"\|") for cell in row] for row in [header, ["---"] * len(header), *rows])
    return [f"| {' | '.join(row)} |" for row in escaped]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.support.model_table", description=__doc__)
    parser.add_argument("types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--hw", nargs="+", default=TARGETS, help="a target that has no column gets one")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # Miniatures are too small to share out.
    # A target that this machine cannot run refuses every type, which says nothing about the types.
    for target, outcome in try_type("llama", arguments.hw).items():
        if outcome.verdict == "refused":
            sys.exit(f"hw={target} cannot be tried here. {outcome.detail}")
    gc.freeze()  # The imports are done, and their million objects need not be scanned again.
    failed = False
    for model_type in arguments.types:
        row = try_type(model_type, arguments.hw)
        print(model_type, *(f"{target} {_cell(row[target])}" for target in row), sep=" | ", flush=True)
        if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            record(model_type, row)
        failed |= any(outcome.verdict == "failed" for outcome in row.values())
    sys.exit(failed)


if __name__ == "__main__":
    main()
