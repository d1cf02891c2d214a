"""Writes the kept figures into the tables of docs/performance.md."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmarks.contenders import ROOT
from benchmarks.figures import Figure, kept_figures
from benchmarks.suites.release import RELEASE

PAGE = ROOT / "docs" / "performance.md"
TABLES = {
    "builds": ("small_model", "quantised_model", "release_validation", "full_size"),
    "programs": ("cores_smollm2", "cores_granite", "cores_qwen", "cores_full_size"),
    "calibration": ("same_text_smollm2", "same_text_granite"),
    "serving": ("serving", "first_token", "shipped_prefix", "chosen_adapters"),
    "speculation": ("lookup_smollm2", "draft_smollm2"),
    "retrieval": ("embedding",),
}
"""For each table, which the page marks with `<!-- title -->`, the benchmarks that fill it."""
HEADINGS = ("Work", "Ours", "Beside", "Ratio")


def without_release(figures: Sequence[Figure]) -> Iterator[Figure]:
    """The manual is of today's product, so it compares that only with other tools."""
    beside_others = {figure.work for figure in figures if figure.peer != RELEASE}
    for figure in figures:
        if figure.peer != RELEASE:
            yield figure
        elif figure.work not in beside_others:
            yield replace(figure, peer="", theirs=())


def table(figures: Iterator[Figure]) -> str:
    """A figure that has several peers is given once, in the first of its rows."""
    rows, before = [HEADINGS, ["---"] * len(HEADINGS)], None
    for figure in figures:
        cells = figure.cells()[: len(HEADINGS)]
        rows.append(["", "", *cells[2:]] if cells[:2] == before else cells)
        before = cells[:2]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def main() -> None:
    for title, names in TABLES.items():
        if missing := [name for name in names if not kept_figures(name)]:
            print(f"The table of {title} is left as it is, because these have not run: {', '.join(missing)}.")
            continue
        figures = without_release([figure for name in names for figure in kept_figures(name)])
        before, mark, rest = PAGE.read_text().partition(f"<!-- {title} -->\n")
        PAGE.write_text(before + mark + table(figures) + re.sub(r"\A(\|.*\n)*", "", rest))


if __name__ == "__main__":
    main()
