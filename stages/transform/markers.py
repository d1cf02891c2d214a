"""The sizes at which a model is traced: primes that divide none of its own, so that each stays known."""

import math
from collections.abc import Iterable, Iterator
from itertools import count, islice

import torch

_LEAST = 211
_LONGEST = 40000


def choose_markers(model: torch.nn.Module, context: int) -> list[tuple[int, int]]:
    """Two pairs of batch size and length. The second is long, to reach code that only long inputs do."""
    sizes = {size for tensor in (*model.parameters(), *model.buffers()) for size in tensor.shape if size}

    def free_primes(candidates: Iterable[int]) -> Iterator[int]:
        primes = (n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))
        return (prime for prime in primes if all(size % prime for size in sizes))

    first, second, short, other = islice(free_primes(count(_LEAST)), 4)
    long = next(free_primes(range(min(context, _LONGEST), other, -1)), other)
    return [(first, short), (second, long)]
