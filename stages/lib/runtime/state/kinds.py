"""A class for each kind of state says how it grows, how it is shared, and how it forgets its latest tokens.

Where state is paged, a sequence has a table of the *entries* that it holds in a pool. Keys and values take an
entry for each page of positions, and a recurrent state takes one in all.
"""

from dataclasses import dataclass
from typing import ClassVar

from stages.lib.ir.paging import PAGE_TOKENS


@dataclass(frozen=True)
class Full:
    """The keys and values of every token. A new token leaves those of the earlier ones as they are."""

    only_appends: ClassVar[bool] = True
    """Whether a sequence can go on in an entry that it shares, without changing what the others read."""

    def columns(self, start: int, stop: int) -> range:
        """Return the places in a sequence's table that a run of the tokens from `start` to `stop` needs."""
        return range(_pages(stop))

    def written_column(self, start: int) -> int:
        """Return the place in the table that the token at `start` is written to."""
        return start // PAGE_TOKENS

    def most_entries(self, length: int, chunk: int) -> int:
        """Return the most entries that a sequence holds at once, as it grows to `length` in such chunks."""
        return _pages(length)

    def can_drop(self, count: int, length: int, tentative: int) -> bool:
        """Say whether a sequence can forget its last `count` tokens. Its last few may be `tentative`."""
        return True


@dataclass(frozen=True)
class Window(Full):
    """The keys and values of the latest `size` tokens. Older ones are overwritten, or their pages freed."""

    size: int

    def columns(self, start: int, stop: int) -> range:
        return range(max(start + 1 - self.size, 0) // PAGE_TOKENS, _pages(stop))

    def most_entries(self, length: int, chunk: int) -> int:
        return min(_pages(length), _pages(self.size + chunk) + 1)

    def can_drop(self, count: int, length: int, tentative: int) -> bool:
        return length <= self.size or count <= tentative


@dataclass(frozen=True)
class Recurrent:
    """A summary of all the tokens, which each of them changes. Tentative tokens wait beside it."""

    only_appends: ClassVar[bool] = False

    def columns(self, start: int, stop: int) -> range:
        return range(1)

    def written_column(self, start: int) -> int:
        return 0

    def most_entries(self, length: int, chunk: int) -> int:
        return 1

    def can_drop(self, count: int, length: int, tentative: int) -> bool:
        return count <= tentative


Kind = Full | Window | Recurrent


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
