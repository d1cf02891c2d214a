"""Frozen dataclasses stored as versioned JSON, the same bytes on every machine."""

import dataclasses
import json
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, Self, get_args, get_origin, get_type_hints

from stages.errors import InputError

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Record:
    """A dataclass that lives in the file `FILE` of an artifact's folder."""

    FILE: ClassVar[str]

    def encode(self) -> bytes:
        text = json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1, sort_keys=True)
        return f"{text}\n".encode()

    def write(self, folder: Path) -> None:
        (folder / self.FILE).write_bytes(self.encode())

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / cls.FILE
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format")) > FORMAT:
                raise InputError(f"{path} has format {version}, newer than {FORMAT}. Upgrade to open it.")
            record: Self = _revive(cls, fields)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"Cannot read {path} ({error}). Build or pack it again.") from error
        return record


def _revive(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    arguments = get_args(kind)
    if isinstance(kind, UnionType):
        return _revive(arguments[0], value)
    if get_origin(kind) is tuple:
        return tuple(_revive(arguments[0], item) for item in value)
    if get_origin(kind) is dict:
        return {key: _revive(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: _revive(hints[name], item) for name, item in value.items()})
    return value
