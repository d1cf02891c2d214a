"""The one way in which frozen dataclasses are stored as versioned JSON, and read back.

What is read is checked against the dataclass's annotations, since a stored file may be damaged or edited.
"""

import dataclasses
import json
from collections.abc import Callable
from enum import Enum
from functools import cache, cached_property
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Self, TypeVar, Union, get_args, get_origin, get_type_hints

from stages.errors import InputError

FORMAT = 1
"""The format of a record that has not changed since the first release."""

T = TypeVar("T")
_Decoder = Callable[[Any], Any]


class RecordError(ValueError):
    """Stored data is not the record that was expected."""


class NewerFormatError(RecordError):
    """A later release wrote the record, so this one must not guess at its meaning."""


@dataclasses.dataclass(frozen=True)
class Record:
    """A dataclass that is stored as one JSON file, by default as `FILE` in a folder."""

    FILE: ClassVar[str]
    FORMAT: ClassVar[int] = FORMAT
    """The format that is written. A class that raises it also overrides `upgrade`, or adds only defaults."""

    @classmethod
    def upgrade(cls, fields: dict[str, Any], format: int) -> dict[str, Any]:
        """Return the fields of an earlier format as the current format has them."""
        return fields

    def encode(self) -> bytes:
        """Return the stored form, which is the same on every machine."""
        text = json.dumps({"format": self.FORMAT, **dataclasses.asdict(self)}, indent=1, sort_keys=True)
        return f"{text}\n".encode()

    @classmethod
    def parse(cls, data: bytes | str) -> Self:
        """Read the stored form of this or any earlier format, or raise `RecordError`."""
        try:
            fields = decode(dict[str, Any], json.loads(data))
            format = decode(int, fields.pop("format"))
            if format > cls.FORMAT:
                raise NewerFormatError(f"it has format {format}, and this version knows {cls.FORMAT}")
            return decode(cls, fields if format == cls.FORMAT else cls.upgrade(fields, format))
        except RecordError:
            raise
        except KeyError as error:
            raise RecordError(f"it lacks {error}") from error
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise RecordError(str(error)) from error

    def write(self, folder: Path) -> None:
        (folder / self.FILE).write_bytes(self.encode())

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.read_file(folder / cls.FILE)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        try:
            return cls.parse(path.read_bytes())
        except NewerFormatError as error:
            raise InputError(f"Cannot read {path}: {error}. Upgrade to open it.") from error
        except (OSError, RecordError) as error:
            raise InputError(f"Cannot read {path} ({error}). Build or pack it again.") from error


def decode(kind: type[T], value: Any) -> T:
    """Turn parsed JSON into a value of that type, or raise `RecordError`.

    The dataclasses of a union are told apart by the names of their fields.
    """
    decoded: T = _decoder(kind)(value)  # type: ignore[arg-type]
    return decoded


@cache
def _decoder(kind: Any) -> _Decoder:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin in (UnionType, Union):
        return _union(arguments)
    if origin is Literal:
        return lambda value: value if value in arguments else _refuse(value, f"one of {arguments}")
    if origin is tuple and ... not in arguments:
        return _fixed_tuple([_decoder(argument) for argument in arguments])
    if origin in (tuple, list):
        item = _decoder(arguments[0])
        return lambda value: origin(map(item, _expect(value, list)))
    if origin is dict:
        item = _decoder(arguments[1])
        return lambda value: {name: item(each) for name, each in _expect(value, dict).items()}
    if dataclasses.is_dataclass(kind):
        return _Fields(kind)
    if isinstance(kind, type) and issubclass(kind, Enum):
        known = _decoder(Literal[tuple(member.value for member in kind)])
        return lambda value: kind(known(value))
    if kind is float:
        return lambda value: value if type(value) is int else _expect(value, float)
    return lambda value: value if type(value) is kind else _expect(value, kind)


class _Fields:
    """Decodes one dataclass. Its fields' types are looked at late, so that it may contain itself."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        own = dataclasses.fields(kind)
        self._known = {field.name for field in own}
        self._required = {f.name for f in own if f.default is f.default_factory is dataclasses.MISSING}

    @cached_property
    def _decoders(self) -> dict[str, _Decoder]:
        return {name: _decoder(hint) for name, hint in get_type_hints(self._kind).items()}

    def fits(self, value: Any) -> bool:
        return type(value) is dict and self._required <= value.keys() <= self._known

    def __call__(self, value: Any) -> Any:
        if not self.fits(value):
            names = _expect(value, dict).keys()
            missing, unknown = self._required - names, names - self._known
            raise RecordError(f"it lacks {min(missing)!r}" if missing else f"it has {min(unknown)!r:.80}")
        decoders = self._decoders
        return self._kind(**{name: decoders[name](item) for name, item in value.items()})


def _union(kinds: tuple[Any, ...]) -> _Decoder:
    choices = [_decoder(kind) for kind in kinds if kind is not NoneType]

    def first_that_fits(value: Any) -> Any:
        if value is None and NoneType in kinds:
            return None
        for choice in choices[:-1]:
            if not isinstance(choice, _Fields) or choice.fits(value):
                try:
                    return choice(value)
                except RecordError:
                    continue
        return choices[-1](value)

    return first_that_fits


def _fixed_tuple(items: list[_Decoder]) -> _Decoder:
    def each_in_turn(value: Any) -> tuple[Any, ...]:
        if len(_expect(value, list)) != len(items):
            _refuse(value, f"a list of {len(items)}")
        return tuple(item(each) for item, each in zip(items, value, strict=True))

    return each_in_turn


def _expect(value: Any, kind: type) -> Any:
    return value if type(value) is kind else _refuse(value, f"a value of type {kind.__name__}")


def _refuse(value: Any, wanted: str) -> Any:
    raise RecordError(f"it has {value!r:.80} where {wanted} belongs")
