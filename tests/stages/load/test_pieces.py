"""Any rows of any tree of pieces equal the same rows of the array that NumPy builds whole."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.lib.models.checkpoints import pieces, stored
from stages.lib.models.checkpoints.parameters import ParameterIndex
from stages.lib.models.checkpoints.pieces import Joined, Packed, Rows, Scaled, Stacked, Transposed
from stages.lib.models.checkpoints.stored import DTYPES, Stored
from stages.lib.quantize.blocks import Blocks


class Disk(bytearray):
    def store(self, array, dtype):
        piece = Stored("file", len(self), dtype, array.shape)
        self.extend(array.astype(DTYPES[dtype]).tobytes())
        return piece, array.astype(DTYPES[dtype]).astype(np.float32)

    def pack(self, blocks, *shape):
        parts = blocks.encode(np.random.default_rng(len(self)).normal(size=shape).astype(np.float32))
        stored = [self.store(part, "F32" if part.dtype == np.float32 else "U8")[0] for part in parts]
        return Packed(blocks, *stored), blocks.decode(parts)

    def read_into(self, name, offset, out):
        out.view(np.uint8)[:] = np.frombuffer(bytes(self[offset : offset + out.nbytes]), np.uint8)


def stored_and_read_back(piece):
    return ParameterIndex.parse(ParameterIndex({"w": piece}).encode()).parameters["w"]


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
            return Scaled(values, scales, (2, 3), False), array * spread
    return stored(shape, draw(st.sampled_from(["F32", "F16", "BF16"])))


@settings(max_examples=200)
@given(st.data(), st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 5), st.integers(0, 6))
def test_rows_of_a_piece(data, shape, start, stop):
    disk = Disk()
    piece, array = tree(data.draw, disk, tuple(shape), data.draw(st.integers(0, 3)))
    piece = stored_and_read_back(piece)
    with pytest.MonkeyPatch.context() as patch:
        for module in (pieces, stored):
            patch.setattr(module, "BLOCK_ELEMENTS", 7)
        np.testing.assert_array_equal(piece.read(disk.read_into, start, stop), array[start:stop], strict=True)


@pytest.mark.parametrize("blocks", [Blocks(4, 2, True), Blocks(8, 6, True), Blocks(4, 6)], ids=str)
def test_packed_rows_stay_packed_when_they_are_cut_joined_and_stacked(blocks):
    disk = Disk()
    (a, b, c), (x, y, z) = zip(*(disk.pack(blocks, rows, 6) for rows in (5, 2, 4)), strict=True)
    piece = stored_and_read_back(Stacked((c, Joined((Rows(a, 1, 3), b)))))
    expected = np.stack([z, np.concatenate([x[1:3], y])])
    assert piece.scheme == blocks
    np.testing.assert_array_equal(piece.read(disk.read_into), expected)
    np.testing.assert_array_equal(blocks.decode(piece.read_packed(disk.read_into, 1, 2)), expected[1:])


def test_a_piece_is_only_dense_if_its_parts_differ_or_its_blocks_are_turned():
    disk = Disk()
    packed, other = (disk.pack(Blocks(bits, 4), 4, 4)[0] for bits in (4, 8))
    dense = disk.store(np.ones((4, 4)), "F32")[0]
    assert {p.scheme for p in (Joined((packed, other)), Stacked((packed, dense)), Transposed(packed))} == {
        None
    }


def test_packed_tensors_must_have_the_layout_of_their_scheme():
    packed = Disk().pack(Blocks(4, 4), 4, 8)[0]
    for blocks in (Blocks(8, 4), Blocks(4, 4, zero_points=True)):
        with pytest.raises(ValueError, match="shapes and types"):
            Packed(blocks, packed.quantised, packed.scales)
