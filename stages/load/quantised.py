"""Makes one piece of each quantised weight and its scales, under the dense weight's name."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from stages.errors import InputError
from stages.lib.models.checkpoints.packings import Fp4, Integers, Packing
from stages.lib.models.checkpoints.pieces import Piece, Scaled, Transposed
from stages.lib.models.checkpoints.quantisation import Quantisation, refusal
from stages.lib.models.checkpoints.stored import ReadInto, Stored
from stages.lib.quantize.blocks import LARGEST_BLOCK, Shape

_FLOATS = ("F32", "F16", "BF16")
_UNREADABLE = {
    "absmax": "bitsandbytes",
    "pre_quant_scale": "scales that smooth the activations",
}
_FOR_ACTIVATIONS = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob)_((global_)?scale(_ub)?|zero_point)$|_proj\.[kv]_bias$"
)


def gather_quantised(
    tensors: Mapping[str, Piece], quantisation: Quantisation, read_into: ReadInto
) -> dict[str, Piece]:
    """Return the tensors, with each quantised weight and those that belong to it made into one piece."""
    gatherer = _Gatherer(tensors, quantisation, read_into)
    weights = {
        found[0]: found[1]
        for name, piece in tensors.items()
        if isinstance(piece, Stored) and (found := gatherer.weight(name, piece))
    }
    rest = {name: piece for name, piece in tensors.items() if name not in gatherer.taken}
    for name, piece in rest.items():
        if name in weights:
            raise InputError(f"The checkpoint stores {name} both quantised and dense. Keep one.")
        if quantisation.method == "awq" and name.endswith(".scales"):
            raise refusal(f"AWQ's scales on an activation function (it has {name})")
        _refuse_if_quantised(name, piece, tensors)
    return rest | weights


def set_activation_scales_aside(unused: list[str]) -> tuple[list[str], list[str]]:
    """Return the unused tensors that are not scales of activations, and a note on those that are."""
    others = [name for name in unused if not _FOR_ACTIVATIONS.search(name)]
    if not (count := len(unused) - len(others)):
        return others, []
    return others, [f"Set aside the checkpoint's scales for activations and the cache ({count} tensors)."]


def _refuse_if_quantised(name: str, piece: Piece, tensors: Mapping[str, Piece]) -> None:
    """Refuse a tensor that no format took, if reading it as it is would be wrong."""
    for ending, method in _UNREADABLE.items():
        if name.endswith(f".{ending}"):
            raise refusal(f"{method} (it has {name})")
    if not isinstance(piece, Stored) or _FOR_ACTIVATIONS.search(name):
        return
    if piece.dtype.startswith("F8") and not name.endswith("_zero_point"):
        raise refusal(f"FP8 without scales ({name} has neither {name}_scale nor {name}_scale_inv)")
    if f"{name}_scale_inv" in tensors or f"{name}_scale" in tensors:
        raise refusal(f"scales on {piece.dtype} values ({name})")
    if piece.dtype.startswith(("I", "U")) and name.endswith((".weight", "_blocks", "_packed", "_proj")):
        raise refusal(f"{piece.dtype} weights ({name})")


class _Gatherer:
    def __init__(self, tensors: Mapping[str, Piece], quantisation: Quantisation, read_into: ReadInto) -> None:
        self._tensors, self._config, self._read_into = tensors, quantisation, read_into
        self.taken: set[str] = set()

    def weight(self, name: str, values: Stored) -> tuple[str, Piece] | None:
        """Return the dense name and the piece of the weight whose values these are, if they are quantised."""
        dense, has_scale = name, f"{name}_scale" in self._tensors
        piece: Piece
        if name.endswith(".qweight"):
            module = name.removesuffix(".qweight")
            dense, piece = f"{module}.weight", self._gptq_or_awq(module, values)
        elif name.endswith(".weight_packed"):
            dense = name.removesuffix("_packed")
            piece = self._fp4(dense, values) if values.dtype == "U8" else self._compressed(dense, values)
        elif name.endswith("_blocks") and values.dtype == "U8":
            dense = name.removesuffix("_blocks")
            piece = self._mxfp4(dense, values)
        elif values.dtype.startswith("F8") and (has_scale or f"{name}_scale_inv" in self._tensors):
            piece = self._fp8(name, values, self._needed(f"{name}_scale" + "_inv" * (not has_scale)))
        elif values.dtype == "I8" and has_scale and self._config.method == "compressed-tensors":
            piece = self._compressed(name, values)
        elif values.dtype == "U8" and f"{name}_scale_2" in self._tensors:
            piece = self._fp4(name, values)
        else:
            return None
        self.taken.add(name)
        return dense, piece

    def _gptq_or_awq(self, module: str, values: Stored) -> Integers:
        packings: dict[str | None, Packing] = {"gptq": "gptq", "gptq_v2": "gptq_v2", "awq": "awq"}
        if (packing := packings.get(self._config.method)) is None:
            raise InputError(
                f"The checkpoint has {module}.qweight, but config.json does not say whether that is GPTQ or "
                'AWQ. Copy its quantize_config.json into config.json as "quantization_config", with a '
                '"quant_method" of "gptq" or "awq".'
            )
        scales, zeros = self._needed(f"{module}.scales"), self._needed(f"{module}.qzeros")
        order = self._optional(f"{module}.g_idx")
        tensors = values, scales, zeros, order
        _check(module, tensors, all(len(x.shape) == 2 and min(x.shape) for x in (values, scales, zeros)))
        groups, rows = scales.shape
        bits = 32 * zeros.shape[1] // rows
        _check(module, tensors, bits in ((4,) if packing == "awq" else (2, 3, 4, 8)))
        width = values.shape[0] if packing == "awq" else 32 * values.shape[0] // bits
        group = self._group_size(width, groups)
        _check(
            module,
            tensors,
            values.dtype == zeros.dtype == "I32"
            and scales.dtype in _FLOATS
            and values.shape == ((width, rows / 8) if packing == "awq" else (width * bits / 32, rows))
            and zeros.shape == (groups, rows * bits / 32)
            and (order is None or (order.shape == (width,) and order.dtype in ("I32", "I64")))
            and _fills_bytes(group, width, bits),
        )
        reordered = self._config.reordered and order is not None and groups > 1
        block = _block_size(module, group, rows, width)
        return Integers(
            packing, bits, group, block, (rows, width), *tensors, self._config.symmetric, reordered
        )

    def _compressed(self, name: str, values: Stored) -> Integers:
        """Read compressed-tensors' integers, which are packed into words or stored one to a byte."""
        scales, zeros = _as_matrix(self._needed(f"{name}_scale")), self._optional(f"{name}_zero_point")
        order, dims = self._optional(f"{name}_g_idx"), self._optional(f"{name}_shape")
        tensors = values, scales, (zeros := zeros and _as_matrix(zeros)), order
        _check(
            name,
            tensors,
            len(values.shape) == 2 == len(scales.shape) and min(*values.shape, *scales.shape) > 0,
        )
        (rows, columns), groups = values.shape, scales.shape[1]
        bits, width = (8, columns) if values.dtype == "I8" else self._bits_and_width(name, columns, dims)
        group = self._group_size(width, groups)
        zero_forms = ("I8", scales.shape), ("I32", (math.ceil(rows * bits / 32), groups))
        _check(
            name,
            tensors,
            values.dtype in ("I8", "I32")
            and scales.dtype in _FLOATS
            and scales.shape in ((rows, groups), (1, 1))
            and (zeros is None or (zeros.dtype, zeros.shape) in zero_forms)
            and (order is None or (order.shape == (width,) and order.dtype in ("I32", "I64")))
            and _fills_bytes(group, width, bits),
        )
        block = _block_size(name, group, rows, width)
        return Integers(
            "compressed-tensors", bits, group, block, (rows, width), *tensors, reordered=bool(order)
        )

    def _bits_and_width(self, name: str, words: int, dims: Stored | None) -> tuple[int, int]:
        """Return the bits of a packed value, and the values in a row."""
        widths = [bits for bits in self._config.bits if bits <= 8]
        # The stored shape is read only where the config leaves doubt, since that may fetch a whole shard.
        if widths in ([4], [8]):
            return widths[0], words * 32 // widths[0]
        width = int(dims.read(self._read_into)[1]) if dims and dims.shape == (2,) else 0
        if len(fitting := [bits for bits in widths if math.ceil(width * bits / 32) == words > 0]) != 1:
            raise InputError(
                f"{name}_packed fits none of the num_bits that quantization_config in config.json gives to "
                "integer weights. Check that config.json belongs to these weights."
            )
        return fitting[0], width

    def _group_size(self, width: int, groups: int) -> int:
        """Return the columns in each group but perhaps the last, or 0 if no size gives so many groups."""
        named = (size for size in self._config.group_sizes if math.ceil(width / size) == groups)
        return next(named, 0 if width % groups else width // groups)

    def _fp8(self, name: str, values: Stored, scales: Stored) -> Scaled:
        self._optional(f"{name}_zero_point")  # Older compressed-tensors saves zeros here.
        divides = self._config.scales_divide and f"{name}_scale_inv" in self.taken
        if len(values.shape) in (2, 3):
            *experts, rows, columns = values.shape
            for height, width in (*self._config.fp8_blocks, (1, columns), (rows, 1), (rows, columns)):
                if divides and (rows % height or columns % width):
                    continue  # GPTQModel has no partial blocks, and may list several sizes.
                down, across = math.ceil(rows / height), math.ceil(columns / width)
                spellings: list[Shape] = [(down, across), (down, 1, across, 1)]
                spellings += [(down,)] * (across == 1) + [()] * (down == across == 1)
                if scales.shape in [(*experts, *spelling) for spelling in spellings]:
                    grid = replace(_exponents(scales), dims=(*experts, down, across))
                    return Scaled(values, grid, (height, width), divides)
        raise InputError(
            f"{name} has the shape {list(values.shape)} and scales of {list(scales.shape)}, which do not fit "
            f"blocks of {' or '.join(str(list(block)) for block in self._config.fp8_blocks) or 'any size'}. "
            "Check the size of the blocks in config.json's quantization_config."
        )

    def _fp4(self, name: str, pairs: Stored) -> Fp4:
        """Read ModelOpt's or compressed-tensors' FP4, which has one more scale for the whole matrix."""
        scales = _exponents(self._needed(f"{name}_scale"))
        overall = self._optional(f"{name}_scale_2"), self._optional(f"{name}_global_scale")
        are_scalars = all(math.prod(each.shape) == 1 for each in overall if each)
        _check(
            name,
            (pairs, scales, *overall),
            len(pairs.shape) == 2 and are_scalars and _are_blocks(pairs, scales),
        )
        return Fp4(pairs, scales, *overall)

    def _mxfp4(self, name: str, blocks: Stored) -> Transposed:
        """Read gpt-oss's experts, stored as [experts, out, blocks, 16] and used as [experts, in, out]."""
        scales = self._needed(f"{name}_scales")
        _check(name, (blocks, scales), len(scales.shape) == 3 and blocks.shape == (*scales.shape, 16))
        pairs = replace(blocks, dims=(*scales.shape[:-1], scales.shape[-1] * 16))
        return Transposed(Fp4(pairs, _exponents(scales)))

    def _needed(self, name: str) -> Stored:
        if (tensor := self._optional(name)) is None:
            raise InputError(
                f"The checkpoint lacks {name}, which its quantised weight needs. Download it again."
            )
        return tensor

    def _optional(self, name: str) -> Stored | None:
        if not isinstance(tensor := self._tensors.get(name), Stored):
            return None
        self.taken.add(name)
        return tensor


def _check(name: str, tensors: Iterable[Stored | None], holds: object) -> None:
    if not holds:
        listed = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors if tensor)
        raise InputError(
            f"The quantised tensors of {name} ({listed}) do not fit each other in any supported layout. "
            "Check that config.json belongs to these weights, or use the model's unquantised release."
        )


def _block_size(name: str, group: int, rows: int, width: int) -> int:
    """An expert's matrices must share a scheme. The rows of each are as many as the columns of the next."""
    return math.gcd(LARGEST_BLOCK, group, width, rows if ".experts." in name and rows % 16 == 0 else 0)


def _fills_bytes(group: int, width: int, bits: int) -> bool:
    return group > 0 and (bits > 4 or math.gcd(group, width) % 2 == 0)


def _are_blocks(pairs: Stored, scales: Stored) -> bool:
    return any(scales.shape == (pairs.shape[0], pairs.shape[1] * 2 / size) for size in (16, 32))


def _as_matrix(tensor: Stored) -> Stored:
    return replace(tensor, dims=(*tensor.dims, 1, 1)[: max(2, len(tensor.dims))])


def _exponents(scales: Stored) -> Stored:
    """Scales that are stored as bytes are powers of two, with 127 for 1."""
    return replace(scales, dtype="F8_E8M0") if scales.dtype == "U8" else scales
