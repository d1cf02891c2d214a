"""Reads the metadata and the table of tensors with which a GGUF file begins.

The `gguf` package's own reader needs the whole file, which a plan does not download. It also makes several
arrays of every token, which takes seconds and hundreds of megabytes for a large vocabulary.
"""

import math
import struct
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.documents import MAX_TABLE_BYTES
from stages.lib.models.checkpoints.files import portable_name
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.checkpoints.ggml import Ggml, block_of, can_dequantise
from stages.lib.models.checkpoints.stored import DTYPES, Stored
from stages.lib.sizes import format_size
from stages.progress import Progress
from stages.records import RecordError, decode

T = TypeVar("T")
Tensor = Stored | Ggml

_NUMBERS = {
    GGUFValueType.BOOL: "?",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    **{GGUFValueType[f"INT{8 << power}"]: code for power, code in enumerate("bhiq")},
    **{GGUFValueType[f"UINT{8 << power}"]: code for power, code in enumerate("BHIQ")},
}
"""The code by which `struct` knows each type of number."""
_FLOATS = ("F32", "F16", "BF16")
_FETCHED_BYTES = 4 << 20
_MOST_AXES = 4
AGAIN = "Download or convert it again."


@dataclass(frozen=True)
class Header:
    where: str
    """The checkpoint, as errors name it."""
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a value of the metadata. Without a default, the file must have it."""
        if key not in self.metadata and default is not None:
            return default
        try:
            return decode(kind, self.metadata[key])
        except KeyError:
            raise self.damaged(f"its metadata lacks {key}") from None
        except RecordError as error:
            raise self.damaged(f"as {key}, {error}") from error

    def damaged(self, finding: str) -> InputError:
        return InputError(f"{self.where} is damaged: {finding}. {AGAIN}")

    def unsupported(self, what: str, advice: str = "") -> UnsupportedError:
        return UnsupportedError(
            f"{self.where} has {what}, which is not supported in a GGUF file. "
            + (advice or "Use the checkpoint that it was converted from.")
        )


def read_header(checkpoint: Checkpoint, progress: Progress) -> Header:
    """Return the metadata of a checkpoint's first file, and the tensors of all its files."""
    headers = [_Reader(checkpoint, file, progress).header() for file in sorted(checkpoint.weights)]
    for number, header in enumerate(headers):
        count, own = header.get("split.count", int, 1) or 1, header.get("split.no", int, 0)
        if (own, count) != (number, len(headers)):
            raise InputError(
                f"{header.where} is file {own + 1} of a model's {count}, but is not named so. Give it a name "
                f"that ends in -{own + 1:05}-of-{count:05}.gguf, with the model's other files beside it."
            )
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    whole = Header(headers[0].where, headers[0].metadata, tensors)
    stored = sum(len(header.tensors) for header in headers)
    if not len(tensors) == stored == whole.get("split.tensors.count", int, stored):
        raise whole.damaged("the files into which it is split do not belong together")
    return whole


class _Reader:
    """Goes through one file's header, and fetches more of the file whenever it runs out."""

    def __init__(self, checkpoint: Checkpoint, file: str, progress: Progress) -> None:
        self._checkpoint, self._file, self._progress = checkpoint, file, progress
        self._size, self._data, self._at = checkpoint.sizes[file], bytearray(), 0
        where = checkpoint.label if file in checkpoint.label else f"{file} of {checkpoint.label}"
        self._header = Header(where, {}, {})

    def header(self) -> Header:
        header = self._header
        if self._size < 4 or self._bytes(4) != b"GGUF":
            raise InputError(f"{header.where} is not a GGUF file: it does not begin with GGUF. {AGAIN}")
        if (version := self._number("I")) not in (2, 3):
            what = f"version {version} of the format" if version & 0xFFFF else "big-endian numbers"
            raise header.unsupported(what)
        tensor_count, key_count = self._numbers("Q", 2)
        for _ in range(key_count):
            if (key := self._text()) in header.metadata:
                raise header.damaged(f"it has the key {key!r:.100} twice")
            header.metadata[key] = self._value(key)
        entries = sorted(self._entry() for _ in range(tensor_count))
        if (alignment := header.get("general.alignment", int, GGUF_DEFAULT_ALIGNMENT)) < 1:
            raise header.damaged(f"its general.alignment is {alignment}")
        start, reached = self._at + -self._at % alignment, 0
        for offset, name, kind, shape in entries:
            weights, size = (1, DTYPES[kind].itemsize) if kind in _FLOATS else block_of(kind)
            if offset < reached or offset % alignment or shape[-1] % weights or name in header.tensors:
                raise header.damaged(f"its tensor {name!r:.100} does not fit its place")
            if kind not in _FLOATS and len(shape) == 1:
                raise header.unsupported(f"the vector {name!r:.100} in blocks of {kind}")
            piece = Stored if kind in _FLOATS else Ggml
            header.tensors[name] = piece(portable_name(self._file), start + offset, kind, shape)
            reached = offset + math.prod(shape) // weights * size
        if entries and start + reached > self._size:
            raise InputError(
                f"{header.where} is cut short: it has {self._size:,} of {start + reached:,} bytes. {AGAIN}"
            )
        return header

    def _entry(self) -> tuple[int, str, str, tuple[int, ...]]:
        """Return a tensor's offset, name, type and shape. The file lists the innermost axis first."""
        name, axes = self._text(), self._number("I")
        if not 1 <= axes <= _MOST_AXES or not all(shape := self._numbers("Q", axes)[::-1]):
            raise self._header.damaged(f"its tensor {name!r:.100} has no shape")
        code = self._number("I")
        kind = next((kind.name for kind in GGMLQuantizationType if kind == code), f"number {code}")
        if kind not in _FLOATS and not can_dequantise(kind):
            raise self._header.unsupported(
                f"the tensor {name!r:.100} of the type {kind}", "Use a file of another type, such as Q8_0."
            )
        return self._number("Q"), name, kind, shape

    def _value(self, key: str) -> Any:
        kind = self._number("I")
        is_list = kind == GGUFValueType.ARRAY
        kind, count = (self._number("I"), self._number("Q")) if is_list else (kind, 1)
        if kind == GGUFValueType.STRING:
            values: list[Any] = [self._text() for _ in range(count)]
        elif kind not in _NUMBERS:
            raise self._header.damaged(f"its key {key!r:.100} has values of the type {kind}")
        else:
            values = list(self._numbers(_NUMBERS[kind], count))
        if kind == GGUFValueType.FLOAT32 and not is_list:
            return float(str(np.float32(values[0])))  # This is the decimal that the config had, such as 1e-5.
        return values if is_list else values[0]

    def _text(self) -> str:
        try:
            return self._bytes(int.from_bytes(self._bytes(8), "little")).decode()
        except UnicodeDecodeError:
            raise self._header.damaged(f"the text before byte {self._at:,} is not UTF-8") from None

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self._bytes(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", data)

    def _bytes(self, count: int) -> bytearray:
        start, self._at = self._at, self._at + count
        if self._at > (held := len(self._data)):
            if self._at > MAX_TABLE_BYTES:
                raise self._header.damaged(
                    f"its header runs past the limit of {format_size(MAX_TABLE_BYTES)}"
                )
            if self._at <= self._size:
                wanted = min(self._at + _FETCHED_BYTES, self._size) - held
                self._data += self._checkpoint.peek(self._file, held, wanted, self._progress)
            if self._at > len(self._data):
                raise InputError(f"{self._header.where} is cut short: it ends within its header. {AGAIN}")
        return self._data[start : self._at]
