"""Writes the kept figures into the manual's tables, and draws the chart of programs' speed."""

import re
from collections.abc import Sequence

from matplotlib import rc_context
from matplotlib.figure import Figure as Canvas

from benchmarks.contenders import ROOT
from benchmarks.figures import Figure, kept_figures

DOCS = ROOT / "docs"
CHART = DOCS / "performance.svg"
SECTIONS = {
    "builds": ("small_model", "quantised_model", "mixture", "depth", "streaming", "large_cache"),
    "speed": ("smollm2_speed", "granite_speed", "qwen_speed"),
    "genai": ("against_genai", "context_length"),
    "full size": ("full_size",),
    "full size speed": ("full_size_speed",),
    "calibration": ("calibrated_smollm2", "calibrated_granite"),
    "first token": ("first_token",),
    "release": tuple(
        f"release_{name}" for name in ("memory", "prefix", "gap", "smollm2", "granite", "qwen", "first_token")
    ),
    "cores": ("cores_smollm2", "cores_granite", "cores_qwen"),
    "adapters": ("chosen_adapters",),
    "prefixes": ("shipped_prefix",),
    "serving": ("serving",),
    "speculation": ("lookup_smollm2", "lookup_granite", "draft_smollm2", "run_cost_smollm2", "head_qwen"),
    "retrieval": ("embedding", "reranking", "many_texts"),
    "validation": ("validation_memory",),
}
"""For each table, which a page marks with `<!-- title -->`, the benchmarks that fill it."""
HEADINGS = ("Work", "Ours", "Beside", "Ratio")
PEERS = ("Q4_0", "Q8_0", "OpenVINO")


def table(figures: Sequence[Figure]) -> str:
    rows = [HEADINGS, ["---"] * len(HEADINGS), *(figure.cells()[: len(HEADINGS)] for figure in figures)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def draw(figures: Sequence[Figure]) -> None:
    figures = [figure for figure in figures if figure.peer.startswith(PEERS)][::-1]
    gains = [figure.score for figure in figures]
    labels = [f"{figure.work.replace('`', '')} ({figure.peer})" for figure in figures]
    canvas = Canvas(figsize=(9, 0.26 * len(figures) + 1.1), layout="constrained")
    axes = canvas.subplots()
    axes.barh(labels, [gain - 1 for gain in gains], left=1, color="#2a7f62", height=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    for label, gain in zip(labels, gains, strict=True):
        axes.text(max(gain, 1) * 1.05, label, f"{gain:.2f}x", va="center", fontsize=9)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel="How many times as fast as the peer", xlim=(0.7, max(gains) * 1.5))
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        canvas.savefig(CHART, metadata={"Date": None, "Creator": None})


def main() -> None:
    for title, names in SECTIONS.items():
        if missing := [name for name in names if not kept_figures(name)]:
            print(f"The table of {title} is left as it is, because these have not run: {', '.join(missing)}.")
            continue
        figures = [figure for name in names for figure in kept_figures(name)]
        for page in DOCS.glob("*.md"):
            before, mark, rest = page.read_text().partition(f"<!-- {title} -->\n")
            if mark:
                page.write_text(before + mark + table(figures) + re.sub(r"\A(\|.*\n)*", "", rest))
        if title == "speed":
            draw(figures)


if __name__ == "__main__":
    main()
