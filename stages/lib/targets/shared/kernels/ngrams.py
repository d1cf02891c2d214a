"""Hashes the n-gram that ends at each token to rows of an embedding table, as Qwen4 does.

The hash is an exclusive or of 63-bit products. A card has no bitwise operators, keeps its state in 16 bits,
and is not known to compute with more than 32. So ids are remembered as three digits, products are worked out
a byte at a time, and a remainder is summed from those of the bits. With tables of up to 33 million rows for
each head, no sum then exceeds 31 bits.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from onnx_ir import Value

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.scope import LayerScope
from stages.lib.ir.states import NGRAM
from stages.lib.targets.shared.kernels.look_back import look_back

_DIGIT = 256
"""bf16 holds every whole number up to this."""
_DIGIT_WORTH = [_DIGIT**2, _DIGIT, 1]
_BYTES, _BITS = 8, 64
_BITS_OF_BYTES = np.arange(256)[:, None] >> np.arange(8) & 1


def ngram_rows(
    op: LayerScope,
    ids: Value,
    *,
    multipliers: Sequence[int],
    orders: Sequence[int],
    sizes: Sequence[int],
    separator: int,
) -> Value:
    latest = _latest_ids(op, ids, len(multipliers), separator)
    # The exclusive or of the first n products is the parity of their bits' running sum.
    hashes = op.Mod(op.CumSum(_product_bits(op, latest, multipliers), 2), 2)
    worth = np.array([[pow(2, bit, size) for bit in range(_BITS)] for size in sizes])
    terms = op.Mul(op.Gather(hashes, np.subtract(orders, 1), axis=2), worth)
    totals = op.Einsum(op.to_int(terms), equation="bshd->bsh")
    return op.Add(op.Mod(totals, list(sizes)), list(accumulate(sizes[:-1], initial=0)))


def _latest_ids(op: LayerScope, ids: Value, count: int, separator: int) -> Value:
    """Return each token's id and then those before it, as [batch, seq, count, 1]."""
    # An id is stored plus one, so that a cleared state holds no token.
    stored = op.Unsqueeze(op.Add(ids, 1), [2])
    digits = op.to_float(op.Mod(op.Div(stored, _DIGIT_WORTH), _DIGIT))
    found = op.to_int(look_back(op, digits, state=NGRAM.name, distances=range(count), width=3))
    found = op.Einsum(op.to_int(op.Mul(found, _DIGIT_WORTH)), equation="bsnd->bsn")
    found = op.Sub(op.Unsqueeze(found, [3]), 1)
    found = op.Where(op.Less(found, 0), separator, found)
    latest = [op.cut(found, 2, distance, distance + 1) for distance in range(count)]
    for distance in range(2, count):
        latest[distance] = op.Where(op.Equal(latest[distance - 1], separator), separator, latest[distance])
    return op.Concat(*latest, axis=2)


def _product_bits(op: GraphBuilder, ids: Value, multipliers: Sequence[int]) -> Value:
    """Return the bits of each id times its multiplier, lowest first, as [batch, seq, count, 64]."""
    carry, bits = op.value(0), []
    for byte in range(_BYTES):
        total = op.Add(op.Mul(ids, [[factor >> 8 * byte & 255] for factor in multipliers]), carry)
        bits.append(op.Gather(_BITS_OF_BYTES, op.Squeeze(op.Mod(total, 256), [3])))
        carry = op.Div(total, 256)
    return op.Concat(*bits, axis=3)
