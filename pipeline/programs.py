"""Open a program from the path that a build or `pack` printed."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path, PurePosixPath

from pipeline.cache.manifest import ENTRY_NAME
from pipeline.cache.origins import mark_used, read_origin
from pipeline.cache.store import STATE, Store
from pipeline.packs import PackIndex, read_pack
from stages.errors import InputError
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import Bundle, Part
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.program import Program
from stages.lib.targets import open_session
from stages.progress import Progress


class _CachedProgram(Program):
    locks: ExitStack

    def close(self) -> None:
        with self.locks:
            super().close()


def open_bundle(bundle: Bundle, options: RunOptions, progress: Progress) -> Program:
    return Program(bundle, partial(open_session, options=options), progress)


def open_program(path: Path, options: RunOptions, progress: Progress) -> Program:
    if (path / PackIndex.FILE).is_file():
        return open_bundle(read_pack(path), options, progress)
    with ExitStack() as locks:
        program = _CachedProgram(
            _hold_bundle(path, locks, progress), partial(open_session, options=options), progress
        )
        program.locks = locks.pop_all()
    return program


def _hold_bundle(path: Path, locks: ExitStack, progress: Progress) -> Bundle:
    folder = path.parent if path.name == "qpc" else path
    root = next((at for at in folder.parents if (at / STATE).is_dir()), None)
    named = ENTRY_NAME.fullmatch(folder.name)
    if root is None or named is None or not (folder / ProgramSpec.FILE).is_file():
        raise InputError(
            f"{path} is not a program. Give a qpc folder that a build printed, where it lies in its "
            "cache, or a folder that `pack --out DIR` wrote."
        )
    with closing(Store(root, progress)) as store:
        origin = read_origin(store, named["key"])
        if origin is None or origin.model is None:
            raise InputError(f"The cache has lost which tokenizer goes with {folder}. Run its build again.")
        exports = [PurePosixPath(place).parent for place in origin.programs.values()]
        for place in dict.fromkeys([*origin.needs, *exports]):
            key = place.name.rpartition("-")[2]
            locks.enter_context(store.lock(key, "use").acquire(progress, place.name, shared=True))
            found = store.look(place)
            # A QPC that was fetched runs on a card without its export.
            if found.state != "hit" and not (found.state == "absent" and place in exports):
                raise InputError(f"{root / place}: {found.problem or 'it is gone'}. Run its build again.")
            mark_used(store, key)
    return Bundle(
        root / origin.model, {part: Part.at(root / place) for part, place in origin.programs.items()}
    )
