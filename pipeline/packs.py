"""A standalone copy of a validated build, to ship.

pack.json, SHA256SUMS, validation.json
model/                     facts, config and tokenizer
language/, vision/         an export's graph and weights
    <part>/                a program
"""

import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from stages.errors import InputError, StageError, ValidationError
from stages.lib.ir.interface import WEIGHTS_FILE
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts
from stages.lib.runtime.bundle import Bundle, Part
from stages.progress import Advance, Progress
from stages.records import Record

MODEL = PurePosixPath("model")
CHECKSUMS = "SHA256SUMS"
SCRIPT = "compile.sh"
COMPILED = "qpc"
BLOCK_BYTES = 8 * 2**20

Files = dict[PurePosixPath, Path | bytes]
"""A file to copy, or the bytes to write, for each name in the pack."""


def check_destination(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Remove it, or give another --out.")


def write_pack(bundle: Bundle, report: Path, out: Path, progress: Progress) -> None:
    """Write the pack whole, or not at all. `report` is the programs' validation report."""
    if not json.loads(report.read_bytes())["ok"]:
        raise ValidationError(f"The program failed validation, so it is not packed. See {report}.")
    check_destination(out)
    files = _contents(bundle) | {PurePosixPath("validation.json"): report}
    sizes = {str(name): _size(source) for name, source in sorted(files.items())}
    programs = {part: str(_place(part)) for part in bundle.programs}
    try:
        out = out.resolve()
        out.parent.mkdir(parents=True, exist_ok=True)
        _check_space(out, sum(sizes.values()))
        with TemporaryDirectory(prefix=".pack-", dir=out if out.exists() else out.parent) as scratch:
            draft = Path(scratch) / "pack"
            with progress.task("Packing", sum(sizes.values()), "bytes") as advance:
                digests = {name: _write(draft / name, source, advance) for name, source in files.items()}
            PackIndex(str(MODEL), programs, sizes).write(draft)
            index = hashlib.sha256((draft / PackIndex.FILE).read_bytes()).hexdigest()
            lines = sorted((digests | {PurePosixPath(PackIndex.FILE): index}).items())
            (draft / CHECKSUMS).write_bytes("".join(f"{digest}  {name}\n" for name, digest in lines).encode())
            _publish(draft, out)
    except OSError as error:
        raise StageError(f"Cannot write the pack to {out}: {error}.") from error


def _publish(draft: Path, out: Path) -> None:
    if not out.exists():
        draft.rename(out)
        return
    # The folder may be a mount point or a shell's working folder, so it stays. The index marks it whole.
    for path in sorted(draft.iterdir(), key=lambda path: path.name == PackIndex.FILE):
        path.rename(out / path.name)


def _check_space(out: Path, needed: int) -> None:
    if (free := shutil.disk_usage(out if out.exists() else out.parent).free) < needed:
        raise InputError(
            f"The pack takes {needed / 2**30:.2f} GiB, and {out} has {free / 2**30:.2f} GiB free."
        )


def _place(part: str) -> PurePosixPath:
    return PurePosixPath("vision" if part == "vision" else "language", part)


def _contents(bundle: Bundle) -> Files:
    model = [
        bundle.model / ModelFacts.FILE,
        bundle.model / "config.json",
        *_tree(bundle.model / TOKENIZER_FOLDER),
    ]
    files: Files = {MODEL / path.relative_to(bundle.model).as_posix(): path for path in model}
    for part, own in bundle.programs.items():
        files |= _program(own.folder, _place(part))
    if scripts := sorted(name for name in files if name.name == SCRIPT):
        calls = "".join(f'sh "$here"/{shlex.quote(str(name))} "$@"\n' for name in scripts)
        heading = (
            f"#!/bin/sh\n# Compiles every program of this pack.\n# Usage: {SCRIPT} [SDK folder]\nset -eu\n"
        )
        files[PurePosixPath(SCRIPT)] = f'{heading}here=$(dirname -- "$0")\n{calls}'.encode()
    return files


def _program(folder: Path, place: PurePosixPath) -> Files:
    own = [path for path in folder.iterdir() if _is_shipped(path)] + list(_tree(folder / COMPILED))
    files: Files = {place / path.relative_to(folder).as_posix(): path for path in own}
    spec = ProgramSpec.read(folder)
    graph, weights = Path(os.path.normpath(folder / spec.graph)), folder.parent / WEIGHTS_FILE
    if weights.is_file() and graph.is_file():
        # ONNX looks for weights only beside the graph or below it.
        name = f"{spec.part}.onnx" if files.pop(place / spec.graph, None) else graph.name
        files[place / ProgramSpec.FILE] = replace(spec, graph=f"../{name}").encode()
        return files | {place.parent / name: graph, place.parent / WEIGHTS_FILE: weights}
    if graph in own or not (folder / COMPILED).is_dir():
        raise StageError(f"{folder} cannot run without {weights}, which is missing. Build it again.")
    return {name: source for name, source in files.items() if name.name != SCRIPT}


def _is_shipped(path: Path) -> bool:
    return path.is_file() and path.name != "manifest.json" and path.suffix != ".log" and path.name[0] != "."


def _tree(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.is_file())


def _size(source: Path | bytes) -> int:
    return len(source) if isinstance(source, bytes) else source.stat().st_size


def _blocks(source: Path | bytes) -> Iterator[bytes]:
    if isinstance(source, bytes):
        yield source
        return
    with source.open("rb") as stream:
        while block := stream.read(BLOCK_BYTES):
            yield block


def _write(path: Path, source: Path | bytes, advance: Advance) -> str:
    """A real copy, never a link: onnx refuses weights that have a second name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with path.open("wb") as stream:
        for block in _blocks(source):
            stream.write(block)
            digest.update(block)
            advance(len(block))
    if path.name == SCRIPT:
        path.chmod(0o755)
    return digest.hexdigest()


@dataclass(frozen=True)
class PackIndex(Record):
    """Where a pack keeps things. Paths are relative to its root."""

    FILE = "pack.json"

    model: str
    programs: dict[str, str]
    sizes: dict[str, int]
    """Of every packed file. Their digests are in SHA256SUMS."""


def read_pack(folder: Path) -> Bundle:
    """Open a pack, and refuse one that was not copied whole."""
    if not (folder / PackIndex.FILE).is_file():
        raise InputError(
            f"{folder} is not a pack: it has no {PackIndex.FILE}. Make one with `pack --out DIR`."
        )
    index = PackIndex.read(folder)
    for name, size in index.sizes.items():
        path = _inside(folder, name)
        if not path.is_file() or path.stat().st_size != size:
            raise InputError(
                f"{path} is missing, or not the {size} bytes that were packed. Copy the pack again."
            )
    programs = {part: Part.at(_inside(folder, name)) for part, name in index.programs.items()}
    return Bundle(_inside(folder, index.model), programs)


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(
            f"{folder / PackIndex.FILE} names {name!r}, which is outside the pack. Pack it again."
        )
    return folder.absolute() / name
