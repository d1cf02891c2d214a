"""The CSV report has bare numbers, and a row for each build, or for each of its measurements."""

import csv
import io
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from pipeline.report import evaluation
from pipeline.report.content import ReportedBuild, SweepReport
from stages.lib.targets.sizing import devices_and_cards

VALIDATION = (
    "ok",
    "max_error",
    "tolerance",
    "kl",
    "kl_is_estimate",
    "max_kl",
    "top1",
    "kl_error",
    "kl_tokens",
)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def render(report: SweepReport) -> str:
    rows = [row for entry in report.entries for row in _rows(entry)]
    columns = dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row)
    writer = csv.DictWriter(stream := io.StringIO(), list(columns))
    writer.writeheader()
    writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)
    # Without the mark, Excel reads the file in the system's own code page.
    return text if (text := stream.getvalue()).isascii() else f"\N{ZERO WIDTH NO-BREAK SPACE}{text}"


def _rows(entry: ReportedBuild) -> Iterator[dict[str, Any]]:
    build = entry.build
    row: dict[str, Any] = {"build": entry.name, "model": build.model, **entry.settings}
    row |= {"ok": build.ok, "error": build.error}
    row |= dict(zip(("weights_bytes", "state_bytes"), entry.memory or (None, None), strict=True))
    if entry.sizing:
        row["devices"], row["cards"] = devices_and_cards(entry.sizing)
    for sizing in entry.sizing:
        row |= {
            f"{sizing.part}_devices": sizing.devices,
            f"{sizing.part}_calculated_device_bytes": sizing.total_bytes,
        }
        for run, work in (("prefill", sizing.prefill), ("decode", sizing.decode)):
            if work:
                row[f"{run}_calculated_flops"] = work.flops
                ceiling = work.max_tokens_per_s
                row[f"{run}_calculated_max_tokens_per_s"] = ceiling and round(ceiling, 1)
    row |= {f"validation_{name}": (build.validation or {}).get(name) for name in VALIDATION}
    row |= evaluation.cells(build) | ({"evaluation_size_bytes": entry.size} if build.evaluation else {})
    if speed := entry.speed if entry.bench is None else None:
        how = "" if speed.runner else "calculated_"
        row |= {f"{how}ttft_s": speed.ttft_s, f"{how}decode_tokens_per_s": speed.tokens_per_s}
    if entry.outcome:
        row |= {"outcome": entry.outcome, "size_bytes": entry.size}
    for step in build.stages:
        label = step.label.replace(" ", "_")
        row |= {f"{label}_status": step.status, f"{label}_s": round(step.seconds, 3)}
    row["notes"] = " ".join(build.notes)
    if entry.bench is None:
        yield row
        return
    for measurement in map(asdict, entry.bench.measurements):
        metrics = measurement.pop("metrics").items()
        figures = {f"{name}_{which}": value for name, spread in metrics for which, value in spread.items()}
        yield row | {"runner": entry.bench.runner} | measurement | figures


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(FORMULA_STARTS) else value
