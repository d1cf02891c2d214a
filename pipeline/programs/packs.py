"""A pack is a standalone copy of a validated build, to ship.

pack.json, SHA256SUMS, validation.json, provenance.json, probe.json
model/                     facts, config, generation settings and tokenizer
<graph>/                   an export's graph and weights, such as language/ and vision/
    <part>/                a program
companions/<name>/         a further model, with its own model/, graphs and provenance.json
"""

import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from pipeline.engine.cache.index import Index, backdate
from pipeline.engine.cache.manifest import MANIFEST, is_inside
from pipeline.engine.cache.store import STATE
from pipeline.programs.provenance import Provenance
from pipeline.programs.verdicts import Verdict, refuse_if_failed
from stages.errors import InputError, StageError, ValidationError
from stages.lib.ir.interface import WEIGHTS_FILE, WEIGHTS_FILES
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts
from stages.lib.runtime.bundle import BINARY_FOLDER, GENERATION_CONFIG, PROBE_FILE, Bundle, PartFiles, Parts
from stages.lib.targets import find_target
from stages.progress import Advance, Progress
from stages.records import Record
from stages.user_cache import cache_root

ROOT, MODEL, COMPANIONS = PurePosixPath(), PurePosixPath("model"), PurePosixPath("companions")
CHECKSUMS = "SHA256SUMS"
SCRIPT = "compile.sh"
VALIDATION = "validation.json"
COPY_AGAIN = "Copy the pack again."
BLOCK_BYTES = 8 * 2**20

Files = dict[PurePosixPath, Path | bytes]
"""A file to copy, or the bytes to write, for each name in the pack."""


def check_destination(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Remove it, or give another --out.")


def write_pack(
    bundle: Bundle,
    provenance: Provenance,
    companions: Mapping[str, Provenance],
    probe: Path | None,
    out: Path,
    progress: Progress,
) -> None:
    """Write the pack whole, or not at all. `companions` has the provenance of each of the bundle's."""
    report, *_ = (_passing_verdict(each).report for each in (provenance, *companions.values()))
    check_destination(out)
    files = _model_files(bundle, provenance, ROOT)
    for companion, other in bundle.companions.items():
        files |= _model_files(other, companions[companion], COMPANIONS / companion)
    files |= _script_for_all(files) | {ROOT / VALIDATION: f"{json.dumps(report, indent=1)}\n".encode()}
    if probe:
        files[ROOT / PROBE_FILE] = probe
    sizes = {str(name): _size(source) for name, source in sorted(files.items())}
    own = _layout(bundle, ROOT)
    others = {name: _layout(each, COMPANIONS / name) for name, each in bundle.companions.items()}
    try:
        out = out.resolve()
        out.parent.mkdir(parents=True, exist_ok=True)
        _check_space(out, sum(sizes.values()))
        with TemporaryDirectory(prefix=".pack-", dir=out if out.exists() else out.parent) as scratch:
            draft = Path(scratch) / "pack"
            with progress.task("Packing", sum(sizes.values()), "bytes") as advance:
                digests = {name: _write(draft / name, source, advance) for name, source in files.items()}
            PackIndex(own.model, own.programs, sizes, others).write(draft)
            index = hashlib.sha256((draft / PackIndex.FILE).read_bytes()).hexdigest()
            lines = sorted((digests | {PurePosixPath(PackIndex.FILE): index}).items())
            (draft / CHECKSUMS).write_bytes("".join(f"{digest}  {name}\n" for name, digest in lines).encode())
            _publish(draft, out)
        with closing(Index(pack_index_folder(), progress)) as memory:
            for name, digest in digests.items():
                memory.remember_digest((out / name).stat(), digest)
    except OSError as error:
        raise StageError(f"Cannot write the pack to {out}: {error}.") from error


def _passing_verdict(provenance: Provenance) -> Verdict:
    if (verdict := provenance.verdict) is None or not verdict.ok:
        raise ValidationError("The program has not passed validation, so it is not packed.")
    remedy = "So it is not packed. `--force validate` tries it again."
    refuse_if_failed(provenance.verdicts, verdict.runner, remedy)
    return verdict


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


def _folder_of(spec: ProgramSpec) -> PurePosixPath:
    graph = spec.part.graph
    return PurePosixPath(graph.pack_folder or graph.name, spec.part.name)


def _layout(bundle: Bundle, root: PurePosixPath) -> "PackLayout":
    return PackLayout(
        str(root / MODEL), {name: str(root / _folder_of(spec)) for name, spec in bundle.specs.items()}
    )


def _model_files(bundle: Bundle, provenance: Provenance, root: PurePosixPath) -> Files:
    model = [
        bundle.model / ModelFacts.FILE,
        bundle.model / "config.json",
        *bundle.model.glob(GENERATION_CONFIG),
        *_tree(bundle.model / TOKENIZER_FOLDER),
    ]
    files: Files = {root / MODEL / path.relative_to(bundle.model).as_posix(): path for path in model}
    for name, own in bundle.programs.items():
        files |= _program(own.folder, root / _folder_of(bundle.specs[name]))
    return files | {root / Provenance.FILE: provenance.for_shipping().encode()}


def _script_for_all(files: Files) -> Files:
    """Return the script that calls those of the programs, if they have any."""
    if not (scripts := sorted(name for name in files if name.name == SCRIPT)):
        return {}
    calls = "".join(f'sh "$here"/{shlex.quote(str(name))} "$@"\n' for name in scripts)
    heading = f"#!/bin/sh\n# Compiles every program of this pack.\n# Usage: {SCRIPT} [SDK folder]\nset -eu\n"
    return {ROOT / SCRIPT: f'{heading}here=$(dirname -- "$0")\n{calls}'.encode()}


def _program(folder: Path, packed: PurePosixPath) -> Files:
    own = [path for path in folder.iterdir() if _is_shipped(path)] + list(_tree(folder / BINARY_FOLDER))
    files: Files = {packed / path.relative_to(folder).as_posix(): path for path in own}
    spec = ProgramSpec.read(folder)
    graph, weights = Path(os.path.normpath(folder / spec.graph)), folder.parent / WEIGHTS_FILE
    if weights.is_file() and graph.is_file() and find_target(spec.target).ships_graph:
        # ONNX looks for weights only beside the graph or below it.
        name = f"{spec.part.name}.onnx" if files.pop(packed / spec.graph, None) else graph.name
        files[packed / ProgramSpec.FILE] = replace(spec, graph=f"../{name}").encode()
        data = {packed.parent / path.name: path for path in folder.parent.glob(WEIGHTS_FILES)}
        return files | data | {packed.parent / name: graph}
    if graph.is_relative_to(folder / BINARY_FOLDER) or not (folder / BINARY_FOLDER).is_dir():
        raise StageError(f"{folder} cannot run without {weights}, which is missing. Build it again.")
    return {name: source for name, source in files.items() if name.name != SCRIPT and source != graph}


def _is_shipped(path: Path) -> bool:
    is_the_caches = path.name in (MANIFEST, Parts.FILE) or path.name[0] == "."
    return path.is_file() and not is_the_caches and path.suffix != ".log"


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
    """Make a real copy and return its digest. onnx refuses weights that have a second name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with path.open("wb") as stream:
        for block in _blocks(source):
            stream.write(block)
            digest.update(block)
            advance(len(block))
    if path.name == SCRIPT:
        path.chmod(0o755)
    backdate(path)
    return digest.hexdigest()


@dataclass(frozen=True)
class PackLayout:
    """Says where a pack keeps one model, and each of its programs."""

    model: str
    programs: dict[str, str]

    def bundle(self, pack: Path) -> Bundle:
        programs = {part: PartFiles.at(_inside(pack, name)) for part, name in self.programs.items()}
        return Bundle(_inside(pack, self.model), programs)


@dataclass(frozen=True)
class PackIndex(Record):
    """Says where a pack keeps things. Paths are relative to its root."""

    FILE = "pack.json"
    FORMAT = 3

    model: str
    programs: dict[str, str]
    sizes: dict[str, int]
    """The size of every packed file. Their digests are in SHA256SUMS."""
    companions: dict[str, PackLayout] = field(default_factory=dict)


def read_pack(folder: Path, progress: Progress) -> Bundle:
    """Open a pack of any format, and refuse one whose bytes are not those that were packed."""
    index = PackIndex.read(folder)
    companions = {name: layout.bundle(folder) for name, layout in index.companions.items()}
    bundle = replace(PackLayout(index.model, index.programs).bundle(folder), companions=companions)
    for name, size in index.sizes.items():
        path = _inside(folder, name)
        if not path.is_file() or path.stat().st_size != size:
            raise InputError(f"{path} is missing, or not the {size} bytes that were packed. {COPY_AGAIN}")
    digests = read_checksums(folder)
    with closing(Index(pack_index_folder(), progress)) as memory:
        for name in (*index.sizes, PackIndex.FILE):
            if memory.file_digest(folder / name, progress) != digests.get(name):
                raise InputError(f"{folder / name} does not match its digest in {CHECKSUMS}. {COPY_AGAIN}")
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
