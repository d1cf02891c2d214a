"""Finds where the tensors lie in a file from `torch.save`.

The file's pickle is never given to an unpickler. Its opcodes are read as data by `pickletools`, and the
few that a state dict needs are interpreted here, so nothing that it names is imported or called.
"""

import io
import math
import pickletools
import struct
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.documents import MAX_TABLE_BYTES
from stages.lib.models.checkpoints.pieces import Piece, Transposed
from stages.lib.models.checkpoints.stored import DTYPES, Stored

_DTYPE_NAMES = {
    "torch DoubleStorage": "F64",
    "torch FloatStorage": "F32",
    "torch HalfStorage": "F16",
    "torch BFloat16Storage": "BF16",
    "torch LongStorage": "I64",
    "torch IntStorage": "I32",
    "torch ShortStorage": "I16",
    "torch CharStorage": "I8",
    "torch ByteStorage": "U8",
    "torch BoolStorage": "BOOL",
    "torch.storage UntypedStorage": "U8",
    "torch float8_e4m3fn": "F8_E4M3",
    "torch float8_e5m2": "F8_E5M2",
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class _Tensor(NamedTuple):
    storage: str
    dtype: str
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Refused(Exception):
    """The pickle asks for something that a state dict has no need of."""


def read_archive(path: Path) -> dict[str, Piece]:
    """Return where each tensor of a saved state dict lies, by its name."""
    try:
        with path.open("rb") as file:
            zipped = file.read(4) == b"PK\x03\x04"
            file.seek(0)
            state, spans = _read_zip(file) if zipped else _read_legacy(file)
        if max((sum(span) for span in spans.values()), default=0) > path.stat().st_size:
            raise ValueError("it is cut short")
        return {
            str(name): _piece(path.name, tensor, *spans[tensor.storage]) for name, tensor in state.items()
        }
    except _Refused as error:
        raise UnsupportedError(
            f"{path} holds more than plain tensors ({error}), and pickled code is never run. "
            "Save the model as safetensors."
        ) from None
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        OSError,
        struct.error,
        zipfile.error,
    ) as error:
        raise InputError(f"{path} is not a whole PyTorch state dict ({error}). Download it again.") from error


def _read_zip(file: BinaryIO) -> tuple[dict[str, _Tensor], dict[str, tuple[int, int]]]:
    spans = {}
    for zipped_file in zipfile.ZipFile(file).infolist():
        if zipped_file.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its contents are compressed")
        file.seek(zipped_file.header_offset + 26)
        start = zipped_file.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        spans[zipped_file.filename.partition("/")[2].removeprefix("data/")] = (start, zipped_file.file_size)
    file.seek(spans["data.pkl"][0])
    return _interpret(io.BytesIO(file.read(min(spans["data.pkl"][1], MAX_TABLE_BYTES)))), spans


def _read_legacy(file: BinaryIO) -> tuple[dict[str, _Tensor], dict[str, tuple[int, int]]]:
    """Read the form from before torch 1.6, which is five pickles and then each storage after its length."""
    head = io.BytesIO(file.read(MAX_TABLE_BYTES))
    if _interpret(head) != _LEGACY_MAGIC:
        raise ValueError("it has no PyTorch signature")
    _protocol, _platform, state, storages = (_interpret(head) for _ in range(4))
    widths = {tensor.storage: DTYPES[tensor.dtype].itemsize for tensor in state.values()}
    spans = {}
    file.seek(head.tell())
    for storage in storages:
        size = struct.unpack("<Q", file.read(8))[0] * widths[storage]
        spans[storage] = (file.tell(), size)
        file.seek(size, io.SEEK_CUR)
    return state, spans


def _piece(file: str, tensor: _Tensor, start: int, size: int) -> Piece:
    if not all(type(number) is int and number >= 0 for number in (tensor.first, *tensor.shape)):
        raise ValueError("a tensor has no shape")
    width = DTYPES[tensor.dtype].itemsize
    if (tensor.first + math.prod(tensor.shape)) * width > size:
        raise ValueError("a tensor is larger than its storage")
    offset = start + tensor.first * width
    steps = enumerate(zip(tensor.shape, tensor.strides, strict=True), 1)
    dense = all(extent == 1 or stride == math.prod(tensor.shape[axis:]) for axis, (extent, stride) in steps)
    if dense or 0 in tensor.shape:
        return Stored(file, offset, tensor.dtype, tensor.shape)
    if tensor.strides == (1, tensor.shape[0]):
        return Transposed(Stored(file, offset, tensor.dtype, tensor.shape[::-1]))
    raise _Refused("a strided view")


def _interpret(stream: BinaryIO) -> Any:
    """Return the value of one pickle, in which each global is replaced by its name."""
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _LITERALS or name == "GLOBAL":
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "STACK_GLOBAL":
                stack[-2:] = [" ".join(stack[-2:])]
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if opcode.name == "EMPTY_DICT" else [])
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                outer.append(stack)
                stack = []
            case "TUPLE" | "APPENDS" | "SETITEMS":
                items, stack = stack, outer.pop()
                _collect(opcode.name, items, stack)
            case "TUPLE1" | "TUPLE2" | "TUPLE3" | "APPEND" | "SETITEM":
                count = {"TUPLE1": 1, "APPEND": 1, "TUPLE3": 3}.get(opcode.name, 2)
                items, stack = stack[-count:], stack[:-count]
                _collect(opcode.name, items, stack)
            case "BINPERSID":
                stack[-1] = (stack[-1][2], stack[-1][1])
            case "REDUCE":
                stack[-2:] = [_construct(*stack[-2:])]
            case "BUILD":
                stack.pop()
            case name:
                raise _Refused(f"the pickle opcode {name}")
    return stack.pop()


def _collect(opcode: str, items: list[Any], stack: list[Any]) -> None:
    if opcode.startswith("TUPLE"):
        stack.append(tuple(items))
    elif opcode.startswith("APPEND"):
        stack[-1].extend(items)
    elif all(isinstance(key, str) for key in items[::2]):
        stack[-1].update(zip(items[::2], items[1::2], strict=True))
    else:
        raise _Refused("a key that is not a name")


def _construct(function: str, arguments: tuple[Any, ...]) -> Any:
    match function, arguments:
        case "collections OrderedDict", ():
            return {}
        case "torch._utils _rebuild_parameter", (tensor, *_):
            return tensor
        case "torch._utils _rebuild_tensor_v2", ((storage, dtype), first, shape, strides, *_):
            return _Tensor(storage, _DTYPE_NAMES[dtype], first, shape, strides)
        case "torch._utils _rebuild_tensor_v3", ((storage, _), first, shape, strides, _, _, dtype, *_):
            return _Tensor(storage, _DTYPE_NAMES[dtype], first, shape, strides)
    raise _Refused(f"a call of {function[:100].replace(' ', '.')}")
