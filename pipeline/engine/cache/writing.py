"""An artifact is written in a hidden folder and renamed in, and removed so that a crash leaves no doubt."""

import contextlib
import errno
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from pipeline.engine.cache.format1 import read_manifest
from pipeline.engine.cache.index import backdate, hash_file
from pipeline.engine.cache.manifest import HASH, MANIFEST, UNFINISHED, File, Manifest
from pipeline.engine.cache.store import Store
from stages.errors import StageError
from stages.progress import Progress
from stages.records import RecordError

SCRATCH_NAME = re.compile(rf"\..+-(?P<key>{HASH.pattern})\.[0-9a-f]{{8}}\.partial")


@contextlib.contextmanager
def scratch(store: Store, folder: str, key: str, extended: Sequence[Manifest] = ()) -> Iterator[Path]:
    """Give a folder beside an artifact's future path that holds just the files of `extended`.

    The caller has the key's turn.
    """
    final = store.root / folder
    for leftover in final.parent.glob(f".{final.name}-{key}.*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)
    out = final.with_name(f".{final.name}-{key}.{secrets.token_hex(4)}.partial")
    shared = {store.root / each.path / name: file for each in extended for name, file in each.files.items()}
    before = {path: path.stat() for path in shared}
    try:
        try:
            out.mkdir(parents=True)
        except FileNotFoundError:  # gc took the parent for an empty one.
            out.mkdir(parents=True)
        for manifest in extended:
            source = store.root / manifest.path
            for name in (*manifest.files, *(log for log in manifest.logs if (source / log).exists())):
                _link(source / name, out / name)
        yield out
    finally:
        shutil.rmtree(out, ignore_errors=True)
        for path, file in shared.items():  # A link changes a file's stamps, but not its bytes.
            with contextlib.suppress(OSError):
                if (now := path.stat()).st_mtime_ns == before[path].st_mtime_ns:
                    store.index.remember_digest(now, file.sha256)


def list_files(
    out: Path, label: str, digests: Mapping[str, str], progress: Progress
) -> tuple[dict[str, File], tuple[str, ...]]:
    """Return the files and the logs that a stage wrote. Those in `digests` are not hashed again."""
    files, logs = {}, []
    for path in sorted(out.rglob("*")):
        name, status = path.relative_to(out).as_posix(), path.lstat()
        if stat.S_ISLNK(status.st_mode):
            raise StageError(f"{label} wrote a link, {name}. An artifact holds only plain files.")
        if stat.S_ISREG(status.st_mode) and name.endswith(".log"):
            logs.append(name)
        elif stat.S_ISREG(status.st_mode):
            digest = digests.get(name) or hash_file(path, progress)
            files[name] = File(status.st_size, digest, bool(status.st_mode & stat.S_IXUSR))
    return files, tuple(logs)


def publish(store: Store, out: Path, manifest: Manifest, *, thorough: bool = False) -> None:
    """Move the files to the manifest's path, unless they are there already. `thorough` reads those first."""
    folder = store.root / manifest.path
    store.hold(manifest.digest)
    with store.turn(manifest.digest, folder.name):
        condition = store.examine(manifest.path, thorough=thorough)
        if condition.state == "whole":
            return
        if condition.state == "newer":
            raise left_alone(folder, condition.problem)
        manifest.write(out)
        for name in (*manifest.files, MANIFEST):
            if (out / name).stat().st_nlink == 1:  # A linked file was published before.
                backdate(out / name)
                _sync(out / name)
        for inner in {out, *((out / name).parent for name in manifest.files)}:
            _sync(inner)
        try:
            out.rename(folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            _refill(folder, out, manifest)
        _sync(folder.parent)
        for name, file in manifest.files.items():
            store.index.remember_digest((folder / name).stat(), file.sha256)


def left_alone(folder: Path, problem: str) -> StageError:
    return StageError(f"{folder} is left alone: {problem}. Upgrade, or give another cache.dir.")


def discard_damaged(store: Store, manifest: Manifest) -> None:
    """Remove what is left of an artifact whose recipe has now given other bytes."""
    folder = store.root / manifest.path
    with store.turn(manifest.digest, folder.name):
        if store.examine(manifest.path).state == "damaged":
            (folder / UNFINISHED).write_bytes(manifest.encode())
            empty_entry(folder)


def empty_entry(folder: Path) -> None:
    """Remove the files that the entry's manifest lists, and no others."""
    _remove_listed(folder)
    with contextlib.suppress(FileNotFoundError):
        (folder / MANIFEST).replace(folder / UNFINISHED)
    _remove_listed(folder)


def _refill(folder: Path, out: Path, manifest: Manifest) -> None:
    """Replace an entry's own files, and keep the entries and anything else that lie among them."""
    empty_entry(folder)
    (out / MANIFEST).replace(folder / UNFINISHED)
    _remove_files(folder, list(manifest.files))
    for name in (*manifest.files, *(log for log in manifest.logs if (out / log).exists())):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).replace(folder / name)
    _sync(folder)
    (folder / UNFINISHED).replace(folder / MANIFEST)


def _remove_listed(folder: Path) -> None:
    try:
        manifest = read_manifest(folder / UNFINISHED)
    except FileNotFoundError:
        return
    except RecordError:
        pass
    else:
        _remove_files(folder, [*manifest.files, *manifest.logs])
    (folder / UNFINISHED).unlink()


def _remove_files(folder: Path, names: list[str]) -> None:
    for name in map(PurePosixPath, names):
        inner = [folder / parent for parent in name.parents[:-1]]
        if any(parent.is_symlink() for parent in inner):
            continue
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            (folder / name).unlink()
        for parent in (folder / name, *inner):
            with contextlib.suppress(OSError):
                parent.rmdir()


def _link(source: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, link)
    except OSError:  # The file system has no hard links, or the file is another user's.
        shutil.copy(source, link)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
