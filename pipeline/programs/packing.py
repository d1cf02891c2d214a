"""Writes a pack, in the layout that `packs` describes."""

import hashlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from pipeline.engine.cache.index import Index, backdate
from pipeline.engine.cache.manifest import MANIFEST, Manifest
from pipeline.programs.deployment import deployment_files
from pipeline.programs.packs import (
    BUILDS,
    CHECKSUMS,
    COMPANIONS,
    ROOT,
    PackIndex,
    PackLayout,
    pack_index_folder,
)
from pipeline.programs.provenance import Provenance
from pipeline.programs.verdicts import Verdict, refuse_if_failed
from stages.errors import InputError, StageError, ValidationError
from stages.lib.ir.interface import WEIGHTS_FILE, WEIGHTS_FILES
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts
from stages.lib.runtime.bundle import BINARY_FOLDER, GENERATION_CONFIG, PROBE_FILE, Bundle, Parts
from stages.lib.sizes import format_size
from stages.lib.targets import find_target
from stages.progress import Advance, Progress

SCRIPT = "compile.sh"
VALIDATION, EVALUATION = "validation.json", "evaluation.json"
BLOCK_BYTES = 8 * 2**20
_LONGEST_NAME = 120

Files = dict[PurePosixPath, Path | bytes]
"""A file to copy, or the bytes to write, for each name in the pack."""


@dataclass(frozen=True)
class PackedBuild:
    """A build that is to be packed, with what is on record of it."""

    bundle: Bundle
    provenance: Provenance
    companions: Mapping[str, Provenance]
    """The provenance of each of the bundle's companions."""
    probe: Path | None = None
    swept: Sequence[str] = ()
    """The overrides that tell it from the other builds of its sweep."""
    evaluation: Mapping[str, Any] | None = None


def check_destination(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Remove it, or give another --out.")


def write_pack(builds: Sequence[PackedBuild], out: Path, presets: Path, progress: Progress) -> list[Path]:
    """Write the pack whole, or not at all. Return the path that opens each build.

    `presets` is the folder of the built-in config, which goes into this package's wheel.
    """
    contents = _Contents()
    homes = [contents.add_build(build, is_alone=len(builds) == 1) for build in builds]
    check_destination(out)
    deployment = deployment_files([build.bundle for build in builds], homes[0], presets)
    files = contents.files | _script_for_all(contents.files) | deployment
    sizes = {str(name): _size(source) for name, source in sorted(files.items())}
    paths = [out / home for home in homes]
    try:
        out = out.resolve()
        out.parent.mkdir(parents=True, exist_ok=True)
        _check_space(out, sum(sizes.values()))
        with TemporaryDirectory(prefix=".pack-", dir=out if out.exists() else out.parent) as scratch:
            draft = Path(scratch) / "pack"
            with progress.task("Packing", sum(sizes.values()), "bytes") as advance:
                digests = {name: _write(draft / name, source, advance) for name, source in files.items()}
            PackIndex(contents.layouts, sizes).write(draft)
            index = hashlib.sha256((draft / PackIndex.FILE).read_bytes()).hexdigest()
            lines = sorted((digests | {PurePosixPath(PackIndex.FILE): index}).items())
            (draft / CHECKSUMS).write_bytes("".join(f"{digest}  {name}\n" for name, digest in lines).encode())
            _publish(draft, out)
        with closing(Index(pack_index_folder(), progress)) as memory:
            for name, digest in digests.items():
                memory.remember_digest((out / name).stat(), digest)
    except OSError as error:
        raise StageError(f"Cannot write the pack to {out}: {error}.") from error
    return paths


class _Contents:
    """Gathers a pack's files. What several builds have in common gets one place, and so is written once."""

    def __init__(self) -> None:
        self.files: Files = {}
        self.layouts: dict[str, PackLayout] = {}
        self._places: dict[tuple[PurePosixPath, Hashable], PurePosixPath] = {}

    def add_build(self, build: PackedBuild, *, is_alone: bool) -> PurePosixPath:
        """Return the folder of the build's records."""
        report, *_ = (_passing_verdict(x).report for x in (build.provenance, *build.companions.values()))
        home = ROOT if is_alone else self._place(BUILDS / _sweep_name(build.swept), len(self.layouts))
        self.files[home / VALIDATION] = f"{json.dumps(report, indent=1)}\n".encode()
        if build.evaluation:
            # The worst passages are the user's own text, which must not ship.
            figures = {name: each for name, each in build.evaluation.items() if name != "worst_passages"}
            self.files[home / EVALUATION] = f"{json.dumps(figures, indent=1)}\n".encode()
        self.files[home / Provenance.FILE] = build.provenance.for_shipping().encode()
        for name, provenance in build.companions.items():
            self.files[home / COMPANIONS / name / Provenance.FILE] = provenance.for_shipping().encode()
        if build.probe:
            self.files[home / PROBE_FILE] = build.probe
        self.layouts[str(home)] = self._add_bundle(build.bundle, ROOT)
        return home

    def _add_bundle(self, bundle: Bundle, root: PurePosixPath) -> PackLayout:
        model = [
            bundle.model / ModelFacts.FILE,
            bundle.model / "config.json",
            *bundle.model.glob(GENERATION_CONFIG),
            *_tree(bundle.model / TOKENIZER_FOLDER),
        ]
        return PackLayout(
            str(self._add_folder(root / "model", bundle.model, model)),
            {name: str(self._add_program(own.folder, root)) for name, own in bundle.programs.items()},
            {name: self._add_bundle(other, COMPANIONS / name) for name, other in bundle.companions.items()},
            tuple(str(self._add_folder(root / "prefixes/prefix", x, _own_files(x))) for x in bundle.prefixes),
        )

    def _add_program(self, folder: Path, root: PurePosixPath) -> PurePosixPath:
        spec, export = ProgramSpec.read(folder), folder.parent
        beside = self._place(root / (spec.part.graph.pack_folder or spec.part.graph.name), _weights(export))
        own = [*_own_files(folder), *_tree(folder / BINARY_FOLDER)]
        graph, weights = Path(os.path.normpath(folder / spec.graph)), export / WEIGHTS_FILE
        if weights.is_file() and graph.is_file() and find_target(spec.target).ships_graph:
            packed = self._add_folder(beside / spec.part.name, folder, [x for x in own if x != graph])
            # ONNX looks for weights only beside the graph or below it.
            stem = packed if graph in own else self._place(beside / graph.stem, graph)
            self.files[stem.with_name(f"{stem.name}.onnx")] = graph
            self.files[packed / ProgramSpec.FILE] = replace(spec, graph=f"../{stem.name}.onnx").encode()
            self.files |= {beside / path.name: path for path in export.glob(WEIGHTS_FILES)}
            return packed
        if graph.is_relative_to(folder / BINARY_FOLDER) or not (folder / BINARY_FOLDER).is_dir():
            raise StageError(f"{folder} cannot run without {weights}, which is missing. Build it again.")
        binary_only = [path for path in own if path.name != SCRIPT and path != graph]
        return self._add_folder(beside / spec.part.name, folder, binary_only)

    def _add_folder(self, wanted: PurePosixPath, folder: Path, paths: Sequence[Path]) -> PurePosixPath:
        packed = self._place(wanted, folder)
        self.files |= {packed / path.relative_to(folder).as_posix(): path for path in paths}
        return packed

    def _place(self, wanted: PurePosixPath, content: Hashable) -> PurePosixPath:
        """Return the wanted path, or a numbered one if other content has that already."""
        if (wanted, content) not in self._places:
            taken = {str(path).lower() for path in self._places.values()}
            names = (f"{wanted}-{number}" if number > 1 else str(wanted) for number in count(1))
            self._places[wanted, content] = PurePosixPath(next(x for x in names if x.lower() not in taken))
        return self._places[wanted, content]


def _passing_verdict(provenance: Provenance) -> Verdict:
    if (verdict := provenance.verdict) is None or not verdict.ok:
        raise ValidationError("The program has not passed validation, so it is not packed.")
    remedy = "So it is not packed. `--force validate` tries it again."
    refuse_if_failed(provenance.verdicts, verdict.runner, remedy)
    return verdict


def _sweep_name(overrides: Sequence[str]) -> str:
    """Return a name such as `ctx_len=512,precision=int4`. Of a path, it has only the last part."""
    pairs = (override.partition("=") for override in overrides)
    name = ",".join(f"{key}={PurePosixPath(value).name}" for key, _, value in pairs)
    return re.sub(r"[^A-Za-z0-9_.,=-]", "", name)[:_LONGEST_NAME] or "build"


def _weights(export: Path) -> Hashable:
    """Return what is equal for exports that have the same weights, even if their graphs differ."""
    if not (export / MANIFEST).is_file():  # A QPC that was fetched has no export.
        return export
    files = Manifest.read(export).files
    return frozenset((name, file) for name, file in files.items() if name.startswith(WEIGHTS_FILE))


def _script_for_all(files: Files) -> Files:
    """Return the script that calls those of the programs, if they have any."""
    if not (scripts := sorted(name for name in files if name.name == SCRIPT)):
        return {}
    calls = "".join(f'sh "$here"/{shlex.quote(str(name))} "$@"\n' for name in scripts)
    heading = f"#!/bin/sh\n# Compiles every program of this pack.\n# Usage: {SCRIPT} [SDK folder]\nset -eu\n"
    return {ROOT / SCRIPT: f'{heading}here=$(dirname -- "$0")\n{calls}'.encode()}


def _own_files(artifact: Path) -> list[Path]:
    """Return the files at the top of an artifact, but for those that only the cache needs."""
    files = (path for path in artifact.iterdir() if path.is_file() and path.suffix != ".log")
    return [path for path in files if path.name not in (MANIFEST, Parts.FILE) and path.name[0] != "."]


def _tree(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.is_file())


def _check_space(out: Path, needed: int) -> None:
    if (free := shutil.disk_usage(out if out.exists() else out.parent).free) < needed:
        raise InputError(
            f"The pack takes {format_size(needed)}, and {out} has {format_size(free, needed)} free."
        )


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


def _publish(draft: Path, out: Path) -> None:
    if not out.exists():
        draft.rename(out)
        return
    # The folder may be a mount point or a shell's working folder, so it stays. The index marks it whole.
    for path in sorted(draft.iterdir(), key=lambda path: path.name == PackIndex.FILE):
        path.rename(out / path.name)
