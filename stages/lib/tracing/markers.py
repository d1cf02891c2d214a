"""Chooses the markers, which are the sizes that stand for batch and length while a model is traced.

Each is a prime that divides none of the model's own sizes, so it can be recognised in any shape.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import count, islice

import torch

CANDIDATES = "candidates"
"""The name of the length over which an indexer scores the earlier tokens."""
_LEAST = 211
_LONGEST = 40000


def choose_markers(model: torch.nn.Module, context: int) -> list[tuple[int, int, int]]:
    """Return two sets of batch size, length and candidates. The second is long, to reach code for that."""
    sizes = {size for tensor in (*model.parameters(), *model.buffers()) for size in tensor.shape if size}

    def free_primes(candidates: Iterable[int]) -> Iterator[int]:
        primes = (n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))
        return (prime for prime in primes if all(size % prime for size in sizes))

    first, second, short, few, more, other = islice(free_primes(count(_LEAST)), 6)
    long = next(free_primes(range(min(context, _LONGEST), other, -1)), other)
    return [(first, short, few), (second, long, more)]
