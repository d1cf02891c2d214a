"""A program is found by the path that a build or `pack` printed, and its bytes are checked."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pipeline.engine.cache.format1 import KeyedManifest, read_manifest, read_origin
from pipeline.engine.cache.manifest import ENTRY_NAME, MANIFEST, Manifest
from pipeline.engine.cache.store import STATE, Store
from pipeline.engine.keys import hash_of
from pipeline.programs.packs import COMPANIONS, pack_index_folder, pack_of, read_checksums, read_pack
from pipeline.programs.provenance import Provenance
from stages.errors import InputError
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import ModelFacts
from stages.lib.runtime.bundle import BINARY_FOLDER, PROBE_FILE, Bundle, PartFiles, Parts
from stages.lib.targets import target_of
from stages.lib.targets.protocol import Target
from stages.lib.uses import stored_use
from stages.lib.uses.protocol import Use
from stages.progress import Progress
from stages.records import RecordError

BUILD_AGAIN = "Run its build again."


@dataclass(frozen=True)
class StoredProgram:
    """A pack, or a program in a cache, whose bytes have been checked."""

    bundle: Bundle
    digest: str
    index: Path
    """The folder of the index that remembers what its probe found on each runner."""
    provenance: Provenance | None = None
    """Format 1 has none, and nor has a program whose build was killed."""
    probe: Path | None = None
    """Its short probe. A program that never passed validation has none, and nor do formats 1 and 2."""
    companions: tuple[Provenance, ...] = ()
    """What is on record of the further models that it runs with."""
    is_format_1: bool = False

    @classmethod
    def in_cache(cls, store: Store, bundle: Bundle, digest: str, provenance: Provenance | None) -> Self:
        probe = Provenance.probe_path(store, digest)
        return cls(bundle, digest, store.state / "index", provenance, probe if probe.is_file() else None)

    @cached_property
    def target(self) -> Target[Any, Any]:
        return target_of(next(iter(self.bundle.programs.values())))

    @cached_property
    def use_name(self) -> str:
        return ModelFacts.read(self.bundle.model).use

    @property
    def use(self) -> Use:
        return stored_use(self.use_name)

    @property
    def has_same_bits(self) -> bool:
        """Whether a validation has shown that guessing tokens ahead changes no logit."""
        verdicts = self.provenance.verdicts if self.provenance else ()
        return any(verdict.report.get("same_bits_with_guesses") for verdict in verdicts)

    @property
    def warnings(self) -> list[str]:
        """What its builds found that whoever runs it should know."""
        if self.is_format_1:
            return []
        if (provenance := self.provenance) is None or provenance.verdict is None:
            return ["This program has not been validated."]
        return [*provenance.objections, *provenance.verdict.report.get("warnings", ())]


def find_program(path: Path, locks: ExitStack, progress: Progress) -> StoredProgram:
    """Check the program at the path. One in a cache is kept from gc until `locks` is closed."""
    if (pack := pack_of(path)) is None:
        return _hold_bundle(path.parent if path.name == BINARY_FOLDER else path, locks, progress)
    build = PurePosixPath(path.relative_to(pack))
    bundle, files = read_pack(pack, build, progress), read_checksums(pack)
    provenance = Provenance.read(path) if str(build / Provenance.FILE) in files else None
    probe = path / PROBE_FILE if str(build / PROBE_FILE) in files else None
    companions = tuple(Provenance.read(path / COMPANIONS / name) for name in bundle.companions)
    digest, index = hash_of([files, str(build)]), pack_index_folder()
    return StoredProgram(bundle, digest, index, provenance, probe, companions, is_format_1=provenance is None)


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
        bundle = _hold_format_1(store, folder, manifest, locks)
        return StoredProgram(bundle, manifest.key, store.state / "index", is_format_1=True)
    if Parts.FILE not in manifest.files or not folder.as_posix().endswith(f"/{manifest.path}"):
        raise not_a_program
    root = folder.parents[manifest.path.count("/")]
    return _hold_parts(locks.enter_context(closing(Store(root, progress))), manifest, locks)


def _hold_parts(store: Store, manifest: Manifest, locks: ExitStack) -> StoredProgram:
    _hold(store, [manifest.path, *manifest.needs], locks)
    folder = store.root / manifest.path
    parts = Parts.read(folder)
    paths = (Path(os.path.normpath(folder / path)) for path in parts.companions.values())
    held = [_hold_bundle(path, locks, store.progress).provenance for path in paths]
    provenance = Provenance.of_artifact(store, manifest.digest)
    stored = StoredProgram.in_cache(store, parts.bundle(folder), manifest.digest, provenance)
    return replace(stored, companions=tuple(filter(None, held)))


def _hold_format_1(store: Store, folder: Path, manifest: KeyedManifest, locks: ExitStack) -> Bundle:
    origin = read_origin(store.state, manifest.key)
    if origin is None or origin.model is None:
        raise InputError(f"The cache has lost which tokenizer goes with {folder}. {BUILD_AGAIN}")
    _hold(store, origin.needs, locks)
    programs = {part: PartFiles.at(store.root / path) for part, path in origin.programs.items()}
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
