"""Counts the work of each form of the experts on a device with static shapes, by which a target chooses."""

from collections.abc import Iterable

from stages.lib.ir.forms import ExpertForm

GATHERED, DENSE = ExpertForm("gathered"), ExpertForm("dense")
PACKED = tuple(ExpertForm("packed", piece) for piece in (8, 16, 32, 64, 128, 256))
ROWS_PER_READ = 128
"""Reading an expert's weights takes about as long as running this many rows through it.

It is calculated from an AI 100's documented bandwidth and arithmetic, with each row's activations in memory.
"""


def expert_work(form: ExpertForm, tokens: int, count: int, k: int) -> tuple[int, int]:
    """Return how often a layer of `count` experts reads one's weights, and the rows that it computes."""
    if form.name == "dense":
        return count, count * tokens
    rows = min(form.piece, tokens) if form.name == "packed" else 1
    pieces = min(tokens * k, (tokens * k + count * (rows - 1)) // rows)
    return pieces, pieces * rows


def cheapest_form(forms: Iterable[ExpertForm], tokens: int, count: int, k: int) -> ExpertForm:
    """Return the form with the least work for a run of so many tokens, which each choose `k` experts."""

    def cost(form: ExpertForm) -> int:
        reads, rows = expert_work(form, tokens, count, k)
        return reads * ROWS_PER_READ + rows

    return min(forms, key=cost)
