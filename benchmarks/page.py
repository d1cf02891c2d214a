"""Writes the kept figures into docs/performance.md, as a table and a chart."""

import re
import sys
from collections.abc import Sequence

from matplotlib import rc_context
from matplotlib.figure import Figure as Canvas

from benchmarks.contenders import ROOT
from benchmarks.figures import Figure, kept_figures

PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "performance.svg"
SECTIONS = {
    "builds": ("small_model", "quantised_model", "mixture", "depth", "streaming", "large_cache"),
    "programs": ("against_genai", "context_length", "experts"),
    "full size": ("full_size",),
}
HEADINGS = ("Work", "Ours", "Beside", "Ratio")
PEERS = ("genai", "mobius", "transformers")


def table(figures: Sequence[Figure]) -> str:
    rows = [HEADINGS, ["---"] * len(HEADINGS), *(figure.cells()[: len(HEADINGS)] for figure in figures)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def draw(figures: Sequence[Figure]) -> None:
    figures = [figure for figure in figures if figure.peer.startswith(PEERS)][::-1]
    gains = [figure.score if figure.at_least else 1 / figure.score for figure in figures]
    labels = [f"{figure.work.replace('`', '')} ({figure.peer})" for figure in figures]
    canvas = Canvas(figsize=(9, 0.34 * len(figures) + 1.1), layout="constrained")
    axes = canvas.subplots()
    axes.barh(labels, [gain - 1 for gain in gains], left=1, color="#2a7f62", height=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    for label, gain in zip(labels, gains, strict=True):
        axes.text(max(gain, 1) * 1.05, label, f"{gain:.2f}x", va="center", fontsize=9)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel="How many times better than the peer", xlim=(0.7, max(gains) * 1.5))
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        canvas.savefig(CHART, metadata={"Date": None, "Creator": None})


def main() -> None:
    if missing := [name for names in SECTIONS.values() for name in names if not kept_figures(name)]:
        sys.exit(f"{PAGE.name} is left as it is, because these have not run: {', '.join(missing)}.")
    sections = {title: [f for name in names for f in kept_figures(name)] for title, names in SECTIONS.items()}
    text = PAGE.read_text()
    for title, figures in sections.items():
        text = re.sub(rf"(<!-- {title} -->\n)(\|.*\n)*", lambda found, f=figures: found[1] + table(f), text)
    PAGE.write_text(text)
    draw([figure for figures in sections.values() for figure in figures])


if __name__ == "__main__":
    main()
