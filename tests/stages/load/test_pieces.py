"""Any rows of any tree of pieces equal the same rows of the array that NumPy builds whole."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.lib.models.checkpoints import pieces
from stages.lib.models.checkpoints.pieces import (
    DTYPES,
    Joined,
    Rows,
    Scaled,
    Stacked,
    Stored,
    Transposed,
    from_json,
    to_json,
)


class Disk(bytearray):
    def store(self, array, dtype):
        piece = Stored("file", len(self), dtype, array.shape)
        self.extend(array.astype(DTYPES[dtype]).tobytes())
        return piece, array.astype(DTYPES[dtype]).astype(np.float32)

    def read_into(self, name, offset, out):
        out.view(np.uint8)[:] = np.frombuffer(bytes(self[offset : offset + out.nbytes]), np.uint8)


def tree(draw, disk, shape, depth):
    def stored(shape, dtype):
        return disk.store(np.random.default_rng(len(disk)).normal(size=shape), dtype)

    def inner(*shape):
        return tree(draw, disk, shape, depth - 1)

    kinds = ["rows", "joined", *["stacked", "transposed", "scaled"] * (len(shape) > 1)]
    match draw(st.sampled_from(kinds)) if depth else "stored":
        case "rows":
            piece, array = inner(shape[0] + 3, *shape[1:])
            return Rows(piece, 2, 2 + shape[0]), array[2:-1]
        case "joined" if shape[0] > 1:
            parts, arrays = zip(inner(1, *shape[1:]), inner(shape[0] - 1, *shape[1:]), strict=True)
            return Joined(parts), np.concatenate(arrays)
        case "stacked":
            parts, arrays = zip(*(inner(*shape[1:]) for _ in range(shape[0])), strict=True)
            return Stacked(parts), np.stack(arrays)
        case "transposed":
            piece, array = inner(*shape[:-2], shape[-1], shape[-2])
            return Transposed(piece), array.swapaxes(-1, -2)
        case "scaled":
            values, array = stored(shape, "F8_E4M3")
            scales, grid = stored((*shape[:-2], -(-shape[-2] // 2), -(-shape[-1] // 3)), "BF16")
            spread = grid.repeat(2, -2).repeat(3, -1)[..., : shape[-2], : shape[-1]]
            return Scaled(values, scales, (2, 3)), array * spread
    return stored(shape, draw(st.sampled_from(["F32", "F16", "BF16"])))


@settings(max_examples=200)
@given(st.data(), st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 5), st.integers(0, 6))
def test_rows_of_a_piece(data, shape, start, stop):
    disk = Disk()
    piece, array = tree(data.draw, disk, tuple(shape), data.draw(st.integers(0, 3)))
    piece = from_json(json.loads(json.dumps(to_json(piece))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_BLOCK_ELEMENTS", 7)
        np.testing.assert_array_equal(piece.read(disk.read_into, start, stop), array[start:stop], strict=True)
