"""What this cache knows of an artifact beyond its bytes: whose it is, and what it is used with."""

import contextlib
import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath

from pipeline.cache.store import Store
from pipeline.graph.keys import FORMAT


@dataclass(frozen=True)
class Origin:
    """From the latest build that used the artifact. Paths are relative to the root, so it can move."""

    place: str
    label: str
    """The model, as the user named it."""
    model: str | None = None
    """Of a program: the load artifact that has its tokenizer."""
    programs: dict[str, str] = field(default_factory=dict)
    """Of a program: itself and those that it runs with, by part."""
    miniature: str | None = None
    """Of a load artifact: the folder under _state/miniatures that it was read from."""

    @property
    def needs(self) -> list[PurePosixPath]:
        return [PurePosixPath(place) for place in (self.model, *self.programs.values()) if place]


def origins_folder(store: Store) -> Path:
    return store.state / "origins"


def read_origin(store: Store, key: str) -> Origin | None:
    try:
        fields = json.loads((origins_folder(store) / f"{key}.json").read_bytes())
        origin = Origin(**{name: value for name, value in fields.items() if name != "format"})
        inside = all(not place.is_absolute() and ".." not in place.parts for place in origin.needs)
        return origin if inside and fields["format"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def write_origin(store: Store, key: str, origin: Origin) -> None:
    """The caller holds the artifact's use lock. On a read-only or full disk the next build tries again."""
    if read_origin(store, key) == origin:
        return
    folder = origins_folder(store)
    partial = folder / f"{key}.{os.urandom(4).hex()}.partial"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps({"format": FORMAT, **asdict(origin)}))
        partial.replace(folder / f"{key}.json")


def mark_used(store: Store, key: str) -> None:
    store.index.set(f"used:{key}", time.time())


def last_use(store: Store, key: str) -> float | None:
    when = store.index.get(f"used:{key}")
    return when if isinstance(when, float) else None
