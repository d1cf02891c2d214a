"""The piece that reads a GGUF file's quantised tensors. The `gguf` package knows their blocks."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from stages.lib.models.checkpoints.stored import BLOCK_ELEMENTS, BasePiece, ReadInto
from stages.lib.quantize.blocks import Blocks, Parts, Shape

_SCHEMES = {"Q4_0": Blocks(4, 32, scale_type="float16"), "Q8_0": Blocks(8, 32, scale_type="float16")}
"""A block of these types is a scale and then its values, which mean what ours do."""


@dataclass(frozen=True)
class Ggml(BasePiece):
    """A tensor whose rows are blocks of one of ggml's types, such as `Q4_K`."""

    file: str
    offset: int
    ggml_type: str
    dims: Shape

    @property
    def shape(self) -> Shape:
        return self.dims

    @property
    def scheme(self) -> Blocks | None:
        return _SCHEMES.get(self.ggml_type)

    @property
    def is_quantised(self) -> bool:
        return True

    @property
    def row_bytes(self) -> int:
        """The bytes that the last axis takes."""
        weights, size = block_of(self.ggml_type)
        return self.dims[-1] // weights * size

    def fill(self, out: np.ndarray, start: int, read_into: ReadInto) -> None:
        step = max(1, BLOCK_ELEMENTS // math.prod(self.dims[1:]))
        for first in range(0, len(out), step):
            rows = out[first : first + step]
            blocks = self._blocks(read_into, start + first, start + first + len(rows))
            # The package works on 16 rows at a time, so it is given them as one.
            rows[...] = _dequantised(blocks.reshape(-1), self.ggml_type).reshape(rows.shape)

    def read_packed(self, read_into: ReadInto, start: int, stop: int) -> Parts:
        blocks, scheme = self._blocks(read_into, start, stop), _SCHEMES[self.ggml_type]
        scales, values = np.ascontiguousarray(blocks[..., :2]).view(np.float16)[..., 0], blocks[..., 2:]
        if scheme.bits == 8:
            values = values ^ np.uint8(scheme.middle)
        else:  # The low halves of the bytes hold the first half of the block.
            values = np.concatenate([scheme.pack(values & 15), scheme.pack(values >> 4)], axis=-1)
        return values.reshape(*scales.shape[:-1], -1), scales

    def _blocks(self, read_into: ReadInto, start: int, stop: int) -> np.ndarray:
        """Return some rows of the first axis, with the last axis as blocks and their bytes."""
        weights, size = block_of(self.ggml_type)
        out = np.empty((stop - start, *self.dims[1:-1], self.dims[-1] // weights, size), np.uint8)
        read_into(self.file, self.offset + start * out[0].nbytes, out.reshape(-1))
        return out


def block_of(ggml_type: str) -> tuple[int, int]:
    """Return the weights that one block of a type holds, and its bytes."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ggml_type]]


@cache
def can_dequantise(ggml_type: str) -> bool:
    try:
        _dequantised(np.zeros(block_of(ggml_type)[1], np.uint8), ggml_type)
    except (KeyError, NotImplementedError):
        return False
    return True


def _dequantised(blocks: np.ndarray, ggml_type: str) -> np.ndarray:
    import gguf

    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[ggml_type])
