"""A pack is a standalone copy of a validated build, or of a sweep's builds, to ship. This module reads one.

pack.json, SHA256SUMS
validation.json, provenance.json, probe.json    what is on record of the build
evaluation.json            its figures on the user's text and tasks, if it was evaluated
model/                     facts, config, generation settings and tokenizer
<graph>/                   an export's graph and weights, such as language/ and vision/
    <part>/                a program
prefixes/prefix/           the state after a conversation's opening
companions/<name>/         a further model, with its own model/, graphs and provenance.json
deploy/                    this package's wheel, its requirements, a Containerfile and a systemd unit

A sweep has each build's records in builds/<name>/. Its builds share the other folders where they are equal,
and those that differ are numbered, as in language/lang-2/.
"""

import os
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.engine.cache.index import Index
from pipeline.engine.cache.manifest import is_inside
from pipeline.engine.cache.store import STATE
from stages.errors import InputError
from stages.lib.runtime.bundle import Bundle, PartFiles
from stages.progress import Progress
from stages.records import Record
from stages.user_cache import cache_root

ROOT, BUILDS, COMPANIONS = PurePosixPath(), PurePosixPath("builds"), PurePosixPath("companions")
CHECKSUMS = "SHA256SUMS"
COPY_AGAIN = "Copy the pack again."


@dataclass(frozen=True)
class PackLayout:
    """Says where a pack keeps one model, and all that it runs with."""

    model: str
    programs: dict[str, str]
    companions: dict[str, "PackLayout"] = field(default_factory=dict)
    prefixes: tuple[str, ...] = ()

    def bundle(self, pack: Path) -> Bundle:
        return Bundle(
            _inside(pack, self.model),
            {part: PartFiles.at(_inside(pack, name)) for part, name in self.programs.items()},
            companions={name: layout.bundle(pack) for name, layout in self.companions.items()},
            prefixes=tuple(_inside(pack, name) for name in self.prefixes),
        )


@dataclass(frozen=True)
class PackIndex(Record):
    """Says where a pack keeps things. Paths are relative to its root."""

    FILE = "pack.json"
    FORMAT = 3

    builds: dict[str, PackLayout]
    """Each build, by the folder of its records. That is the root, unless the pack holds a sweep."""
    sizes: dict[str, int]
    """The size of every packed file. Their digests are in SHA256SUMS."""

    @classmethod
    def upgrade(cls, fields: dict[str, Any], format: int) -> dict[str, Any]:
        """Formats 1 and 2 held one build."""
        layout = {"model": fields["model"], "programs": fields["programs"]}
        return {"builds": {str(ROOT): layout}, "sizes": fields["sizes"]}


def pack_of(path: Path) -> Path | None:
    """Return the pack that this folder is, or that it is one build of."""
    root = path.parents[1] if path.parent.name == BUILDS.name else path
    return next((x for x in (path, root) if os.path.isfile(x / PackIndex.FILE)), None)  # noqa: PTH113 (never raises)


def read_pack(pack: Path, build: PurePosixPath, progress: Progress) -> Bundle:
    """Open a build in a pack of any format, and refuse a pack whose bytes are not those that were packed."""
    index = PackIndex.read(pack)
    if (layout := index.builds.get(str(build))) is None:
        choices = "".join(f"\n  {pack / name}" for name in index.builds)
        problem = "holds the builds of a sweep" if build == ROOT else f"has no build {build.name}"
        raise InputError(f"{pack} {problem}. Give one of these paths:{choices}")
    bundle = layout.bundle(pack)
    for name, size in index.sizes.items():
        path = _inside(pack, name)
        if not path.is_file() or path.stat().st_size != size:
            raise InputError(f"{path} is missing, or not the {size} bytes that were packed. {COPY_AGAIN}")
    digests = read_checksums(pack)
    with closing(Index(pack_index_folder(), progress)) as memory:
        for name in (*index.sizes, PackIndex.FILE):
            if memory.file_digest(pack / name, progress) != digests.get(name):
                raise InputError(f"{pack / name} does not match its digest in {CHECKSUMS}. {COPY_AGAIN}")
    return bundle


def read_checksums(folder: Path) -> dict[str, str]:
    """Return each packed file's SHA-256 by its name."""
    try:
        lines = (folder / CHECKSUMS).read_text("utf-8", errors="replace").splitlines()
    except OSError as error:
        raise InputError(f"Cannot read {folder / CHECKSUMS}: {error.strerror}. {COPY_AGAIN}") from error
    return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}


def pack_index_folder() -> Path:
    """The default cache's index remembers what is known of a pack, so that it is checked only once."""
    return cache_root() / STATE / "index"


def _inside(folder: Path, name: str) -> Path:
    if not is_inside(name):
        raise InputError(
            f"{folder / PackIndex.FILE} names {name!r}, which is outside the pack. Pack it again."
        )
    return folder.absolute() / name
