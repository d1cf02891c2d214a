"""A program is opened from the path that a build or `pack` printed, once its bytes have been checked."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from pipeline.engine.cache.format1 import KeyedManifest, read_manifest, read_origin
from pipeline.engine.cache.manifest import ENTRY_NAME, MANIFEST, Manifest
from pipeline.engine.cache.store import STATE, Store
from pipeline.packs import PackIndex, read_pack
from pipeline.provenance import Provenance
from stages.errors import InputError, StageError
from stages.lib.ir.interface import WEIGHTS_FILES
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import BINARY_FOLDER, Bundle, Part, Parts
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.program import Program
from stages.lib.runtime.session import Session
from stages.lib.targets import open_session, target_of
from stages.progress import Progress
from stages.records import RecordError

BUILD_AGAIN = "Run its build again."


class _CachedProgram(Program):
    locks: ExitStack

    def close(self) -> None:
        with self.locks:
            super().close()


@dataclass(frozen=True)
class StoredProgram:
    """A pack, or a program in a cache, whose bytes have been checked."""

    bundle: Bundle
    provenance: Provenance | None = None
    """Format 1 has none."""

    @property
    def spec(self) -> ProgramSpec:
        """The spec of a language program."""
        return ProgramSpec.read(self.bundle.programs[min(self.bundle.programs)].folder)  # Vision sorts last.


def open_bundle(bundle: Bundle, options: RunOptions, progress: Progress) -> Program:
    return Program(_with_notes(bundle, options), partial(_open_session, options=options), progress)


def open_program(path: Path, options: RunOptions, progress: Progress) -> Program:
    with ExitStack() as locks:
        bundle = find_program(path, locks, progress).bundle
        program = _CachedProgram(
            _with_notes(bundle, options), partial(_open_session, options=options), progress
        )
        program.locks = locks.pop_all()
    return program


def find_program(path: Path, locks: ExitStack, progress: Progress) -> StoredProgram:
    """Check the program at the path. One in a cache is kept from gc until `locks` is closed."""
    if not (path / PackIndex.FILE).is_file():
        return _hold_bundle(path.parent if path.name == BINARY_FOLDER else path, locks, progress)
    bundle = read_pack(path, progress)
    return StoredProgram(bundle, Provenance.read(path) if (path / Provenance.FILE).is_file() else None)


def _with_notes(bundle: Bundle, options: RunOptions) -> Bundle:
    """Add the note that says why slower kernels run here, if they do."""
    note = target_of(next(iter(bundle.programs.values()))).host_kernels(options).note
    return replace(bundle, notes=(*bundle.notes, note)) if note else bundle


def _open_session(part: Part, options: RunOptions) -> Session:
    try:
        return open_session(part, options)
    except StageError as error:
        if link := next(filter(Path.is_symlink, part.folder.parent.glob(WEIGHTS_FILES)), None):
            raise InputError(
                f"{link} is a symbolic link, and ONNX Runtime reads no weights from outside their folder. "
                "Put the file itself there, or copy the pack with `cp -rL`."
            ) from error
        raise


def _hold_bundle(folder: Path, locks: ExitStack, progress: Progress) -> StoredProgram:
    not_a_program = InputError(
        f"{folder} is not a program. Give a qpc folder that a build printed, where it lies in its "
        "cache, or a folder that `pack --out DIR` wrote."
    )
    if not ENTRY_NAME.fullmatch(folder.name) or not (folder / ProgramSpec.FILE).is_file():
        raise not_a_program
    try:
        manifest = read_manifest(folder / MANIFEST)
    except (OSError, RecordError) as error:
        raise InputError(f"{folder}: its manifest cannot be read ({error}). {BUILD_AGAIN}") from error
    if isinstance(manifest, KeyedManifest):
        if (root := next((at for at in folder.parents if (at / STATE).is_dir()), None)) is None:
            raise not_a_program
        store = locks.enter_context(closing(Store(root, progress)))
        return StoredProgram(_hold_format_1(store, folder, manifest, locks))
    if Parts.FILE not in manifest.files or not folder.as_posix().endswith(f"/{manifest.path}"):
        raise not_a_program
    root = folder.parents[manifest.path.count("/")]
    return _hold_parts(locks.enter_context(closing(Store(root, progress))), manifest, locks)


def _hold_parts(store: Store, manifest: Manifest, locks: ExitStack) -> StoredProgram:
    _hold(store, [manifest.path, *manifest.needs], locks)
    folder = store.root / manifest.path
    bundle = Parts.read(folder).bundle(folder)
    provenance = Provenance.of_artifact(store, manifest.digest)
    if provenance is None or provenance.verdict is None or provenance.verdict.ok:
        return StoredProgram(bundle, provenance)
    note = f"This program failed validation. {provenance.verdict.summary}"
    store.progress.note(f"Warning: {note}")
    return StoredProgram(replace(bundle, notes=(note,)), provenance)


def _hold_format_1(store: Store, folder: Path, manifest: KeyedManifest, locks: ExitStack) -> Bundle:
    origin = read_origin(store.state, manifest.key)
    if origin is None or origin.model is None:
        raise InputError(f"The cache has lost which tokenizer goes with {folder}. {BUILD_AGAIN}")
    _hold(store, origin.needs, locks)
    programs = {part: Part.at(store.root / path) for part, path in origin.programs.items()}
    return Bundle(store.root / origin.model, programs)


def _hold(store: Store, paths: Iterable[str], locks: ExitStack) -> None:
    """Check these artifacts and the exports that hold them, and keep gc from them."""
    wanted = dict.fromkeys(paths)
    exports = [os.fspath(PurePosixPath(path).parent) for path in wanted if path.count("/") > 1]
    for path in wanted | dict.fromkeys(exports):
        digest = path.rpartition("-")[2]
        store.hold(digest)
        locks.enter_context(store.opened(path))
        condition = store.examine(path)
        # A QPC that was fetched runs on a card without its export.
        if condition.state != "whole" and not (condition.state == "absent" and path in exports):
            raise InputError(f"{store.root / path}: {condition.problem or 'it is gone'}. {BUILD_AGAIN}")
        store.mark_used(digest)
