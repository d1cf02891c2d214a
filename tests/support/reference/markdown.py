"""Writes the few pieces of Markdown that generated pages have."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    escaped = ([cell.replace("|", r"\|") for cell in row] for row in [header, ["---"] * len(header), *rows])
    return "\n".join(f"| {' | '.join(row)} |" for row in escaped)


def code(*words: str) -> str:
    """Return a list of code spans, without those that would be empty."""
    return ", ".join(f"`{word}`" for word in words if word)


def blocks(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
