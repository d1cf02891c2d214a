"""Pieces that read the published packings of quantised weights into block schemes, with no rounding.

| Packing | Values | Scales | Zero points |
|---|---|---|---|
| GPTQ | [in / n, out] | [groups, out] | [groups, out / n] |
| AWQ | [in, out / 8], in the order 0 2 4 6 1 3 5 7 | [groups, out] | [groups, out / 8], alike |
| compressed-tensors | [out, in / n], or int8 [out, in] | [out, groups] | [out / n, groups], or int8 |

An int32 word holds n values, the first in its lowest bits. Those of 3, 5, 6 or 7 bits run on into the next.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import ml_dtypes
import numpy as np

from stages.errors import InputError
from stages.lib.models.checkpoints.stored import BlockPiece, ReadInto, Stored
from stages.lib.quantize.blocks import Blocks, Parts, Shape

Packing = Literal["gptq", "gptq_v2", "awq", "compressed-tensors"]

_WORD_BITS = 32
"""This many values of any width fill a whole number of words."""
_AWQ_PLACES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])
_DOUBLED_E2M1 = 2 * np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_E2M1_PAIRS = (128 + _DOUBLED_E2M1[np.arange(256)[:, None] >> [0, 4] & 15]).astype(np.uint8).view(np.uint16)
"""The two 8-bit quantised values that each byte of FP4 stands for."""


@dataclass(frozen=True)
class Integers(BlockPiece):
    """A matrix of integers, in which each `group` of a row's weights share a scale and a zero point."""

    packing: Packing
    bits: int
    group: int
    block: int
    """A group that is longer than this, such as a whole row, becomes several blocks with one scale."""
    dims: Shape
    values: Stored
    scales: Stored
    zeros: Stored | None = None
    groups: Stored | None = None
    """The group of each column."""
    symmetric: bool = False
    """Whether the config promises that every zero point is the middle value, so that none is kept."""
    reordered: bool = False
    """Whether the columns of a group may lie apart."""

    @property
    def shape(self) -> Shape:
        return self.dims

    @cached_property
    def scheme(self) -> Blocks:
        return Blocks(
            bits=4 if self.bits <= 4 else 8,
            size=self.block,
            zero_points=self.zeros is not None and not self.symmetric,
            scale_type="float16" if self.scales.dtype == "F16" else "float32",
            reordered=self.reordered,
        )

    def column_order(self, read_into: ReadInto) -> np.ndarray:
        width = self.dims[1]
        in_turn = np.arange(width, dtype=np.int32)
        groups = self.groups.raw_rows(read_into, 0, width) if self.groups else None
        if groups is None or np.array_equal(groups, in_turn // self.group) or (groups == -1).all():
            return in_turn  # compressed-tensors stores -1 for an order that was never set.
        if not self.reordered:
            raise self._contradiction("has columns in activation order", '"desc_act": true')
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_turn // self.group):
            raise InputError(
                f"A g_idx in {self.values.file} does not put {self.group} columns into each group. "
                "Download the checkpoint again."
            )
        return order

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        # Zero points, and AWQ's values, share words across rows. So whole words are read, and then cut.
        first, last = start - start % _WORD_BITS, min(stop + -stop % _WORD_BITS, self.dims[0])
        blocks, width = self.scheme, self.dims[1]
        order = self.column_order(read_into)
        values = self._values(read_into, first, last)
        if self.reordered or self.bits != blocks.bits:
            steps = self._centred(_fields(values, self.bits)[:, :width])
            values = blocks.pack(steps.take(order, axis=1) if self.reordered else steps)
        group_of_block = np.arange(0, width, blocks.size) // self.group
        scales = self._scales(read_into, first, last).astype(blocks.scale_type, copy=False)
        parts = [values[:, : width * blocks.bits // 8], scales[:, group_of_block]]
        if self.zeros:
            zeros = self._centred(self._zeros(self.zeros, read_into, first, last))
            if blocks.zero_points:
                parts.append(blocks.pack(zeros[:, group_of_block]))
            elif (zeros != blocks.middle).any():
                remedy = '"sym": false, or its checkpoint_format ("gptq" or "gptq_v2")'
                raise self._contradiction("has zero points that are not symmetric", remedy)
        return tuple(np.ascontiguousarray(part[start - first : stop - first]) for part in parts)

    def _values(self, read_into: ReadInto, first: int, last: int) -> np.ndarray:
        """Return rows of bytes that hold unsigned values one after another, from the lowest bits on."""
        if self.packing == "awq":
            return _awq_rows(self.values.raw_columns(read_into, first // 8, last // 8))
        if self.packing == "compressed-tensors":
            return _unsigned(self.values.raw_rows(read_into, first, last))
        return _transposed(self.values.raw_columns(read_into, first, last)).view(np.uint8)

    def _scales(self, read_into: ReadInto, first: int, last: int) -> np.ndarray:
        if self.packing == "compressed-tensors":
            return _by_row(self.scales, read_into, first, last)
        return self.scales.raw_columns(read_into, first, last).T

    def _zeros(self, zeros: Stored, read_into: ReadInto, first: int, last: int) -> np.ndarray:
        """Return the unsigned zero points [rows, groups]."""
        if zeros.dtype == "I8":
            return _by_row(zeros, read_into, first, last) + np.int16(1 << (self.bits - 1))
        span = first * self.bits // _WORD_BITS, math.ceil(last * self.bits / _WORD_BITS)
        if self.packing == "compressed-tensors":
            words = _transposed(zeros.raw_rows(read_into, *span))
        else:
            words = zeros.raw_columns(read_into, *span)
        # GPTQ's first format stores each less 1. GPTQModel subtracts from whole words, so a 0 borrows from
        # its neighbour, and the same sum undoes that. At 3 bits it subtracts from each alone.
        is_offset, largest = self.packing == "gptq", (1 << self.bits) - 1
        if is_offset and self.bits != 3:
            words = words.view(np.uint32) + np.uint32(0xFFFFFFFF // largest)
        fields = _fields(words.view(np.uint8), self.bits)[:, : last - first]
        if is_offset and self.bits == 3:
            fields = (fields + 1) & largest
        if self.packing == "awq":
            fields = fields.reshape(len(fields), -1, 8)[..., _AWQ_PLACES].reshape(fields.shape)
        return fields.T

    def _centred(self, fields: np.ndarray) -> np.ndarray:
        """Move narrower values so that their middle is the scheme's."""
        return fields.astype(np.uint8, copy=False) + np.uint8(self.scheme.middle - (1 << (self.bits - 1)))

    def _contradiction(self, finding: str, setting: str) -> InputError:
        return InputError(
            f"A weight in {self.values.file} {finding}, which quantization_config in config.json denies. "
            f"If the file is whole, give that section {setting}."
        )


@dataclass(frozen=True)
class Fp4(BlockPiece):
    """E2M1 values, two to a byte with the first in its low half, times a scale for each block of a row.

    Twice any such value is an integer from -12 to 12, so 8-bit blocks with half the scale hold them exactly.
    """

    pairs: Stored
    scales: Stored
    factor: Stored | None = None
    """ModelOpt multiplies every scale by this number."""
    divisor: Stored | None = None
    """compressed-tensors divides every scale by this one."""

    @property
    def shape(self) -> Shape:
        return (*self.pairs.shape[:-1], 2 * self.pairs.shape[-1])

    @cached_property
    def scheme(self) -> Blocks:
        return Blocks(8, self.shape[-1] // self.scales.shape[-1])

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        scales = self.scales.read(read_into, start, stop)
        if self.factor:
            scales *= self.factor.read(read_into).item()
        if self.divisor:
            scales /= self.divisor.read(read_into).item()
        pairs = self.pairs.raw_rows(read_into, start, stop)
        values = np.empty(pairs.shape, np.uint16)
        for some, out in zip(
            *(np.array_split(x.reshape(-1), pairs.size >> 16 or 1) for x in (pairs, values)), strict=True
        ):
            np.take(_E2M1_PAIRS, some, out=out, mode="wrap")  # NumPy widens the indices, so they are few.
        return values.view(np.uint8), scales / 2


def _by_row(tensor: Stored, read_into: ReadInto, first: int, last: int) -> np.ndarray:
    """Return some rows of a matrix. One of a single row stands for all."""
    if tensor.dims[0] > 1:
        return tensor.raw_rows(read_into, first, last)
    return tensor.raw_rows(read_into, 0, 1).repeat(last - first, axis=0)


def _unsigned(rows: np.ndarray) -> np.ndarray:
    return rows.view(np.uint8) ^ np.uint8(128) if rows.dtype == np.int8 else rows.view(np.uint8)


def _fields(rows: np.ndarray, bits: int) -> np.ndarray:
    """Return the values that rows of bytes hold one after another, one to a byte."""
    if bits in (4, 8):
        return Blocks(4 if bits == 4 else 8, 2).unpack(rows)
    single = np.unpackbits(rows, axis=1, count=rows.shape[1] * 8 // bits * bits, bitorder="little")
    return np.packbits(single.reshape(len(rows), -1, bits), axis=2, bitorder="little")[..., 0]


def _awq_rows(words: np.ndarray) -> np.ndarray:
    """Turn AWQ's words [in, out / 8] into bytes [out, in / 2]."""
    even, odd, low = words[0::2].view(np.uint8), words[1::2].view(np.uint8), np.uint8(15)
    # The four bytes of a word hold rows 0, 4, 1 and 5 in their low halves, and 2, 6, 3 and 7 in their high.
    halves = (even & low) | odd * np.uint8(16), (even >> 4) | (odd & ~low)
    out = np.empty((words.shape[1], 8, len(even)), np.uint8)
    for half, rows in zip(halves, ([0, 4, 1, 5], [2, 6, 3, 7]), strict=True):
        out[:, rows] = _transposed(half).reshape(-1, 4, len(even))
    return out.reshape(-1, len(even))


def _transposed(matrix: np.ndarray) -> np.ndarray:
    """Return a contiguous transpose. Rows a power of two apart evict each other, so they are first spread."""
    spread = np.empty((len(matrix), matrix.shape[1] + 64 // matrix.itemsize), matrix.dtype)
    spread[:, : matrix.shape[1]] = matrix
    return np.ascontiguousarray(spread[:, : matrix.shape[1]].T)
