"""A checkpoint on the Hub: identified by digests before any weights arrive, and usable offline."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from stages.errors import InputError, StageError
from stages.lib.models.checkpoints.files import CONFIG, select_files
from stages.lib.models.checkpoints.folder import Checkpoint, Memo, open_folder, stamps_of
from stages.lib.models.checkpoints.hub_client import COMMIT, Listing, Repository, UnreachableError
from stages.progress import Progress

REPOSITORY_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class HubCheckpoint(Checkpoint):
    repository: Repository

    def path(self, name: str, progress: Progress) -> Path:
        path = self.root / name
        if not path.exists():
            self.repository.download(self.root.name, name, progress, (self.files | self.weights)[name])
        return path

    def peek(self, name: str, offset: int, size: int) -> bytes:
        if (self.root / name).exists():
            return super().peek(name, offset, size)
        return self.repository.read_range(self.root.name, name, offset, size)


def open_hub(name: str, revision: str | None, memo: Memo, progress: Progress) -> Checkpoint:
    repository = Repository(name, _hub_cache(), os.environ.get("HF_ENDPOINT"))
    commit, listing = _resolve(repository, revision or "main", memo, progress)
    root, label = repository.snapshot(commit), f"{name}@{commit[:8]}"
    key = f"hub-files-1:{name}@{commit}"
    if (known := memo.get(key)) is None:
        try:
            listing = listing or _cached_listing(repository, commit) or repository.list_files(commit)[1]
            known = _identify(repository, commit, listing, memo, progress)
        except UnreachableError:
            if not (root / CONFIG).exists():
                raise
            return replace(open_folder(root, label, memo, progress), revision=commit)
        memo.set(key, known)
    stamps = stamps_of(root, known["sizes"])
    for file in known["weights"].keys() & stamps.keys():
        if stamps[file][0] != known["sizes"][file]:
            raise InputError(
                f"{(root / file).resolve()} is not the Hub's {file}. Delete it, and build again."
            )
    # People do edit a downloaded config.json, and transformers then reads their edit.
    files = {
        file: memo.file_digest(root / file, progress) if file in stamps else digest
        for file, digest in known["files"].items()
    }
    return HubCheckpoint(label, commit, files, known["weights"], root, known["sizes"], stamps, repository)


def _hub_cache() -> Path:
    """Where huggingface_hub keeps its files. Asking it would cost a no-op build its import."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def _resolve(repository: Repository, revision: str, memo: Memo, progress: Progress) -> tuple[str, Listing]:
    """The commit that a revision means now, and its files if asking brought them too."""
    if COMMIT.fullmatch(revision):
        return revision, {}
    key = f"hub-revision-1:{repository.name}@{revision}"
    try:
        commit, listing = repository.list_files(revision)
    except UnreachableError:
        if (last := memo.get(key) or _cached_commit(repository, revision)) is None:
            raise
        progress.note(f"Offline: using {repository.name} at {last[:8]}, the last known commit of {revision}.")
        return last, {}
    memo.set(key, commit)
    return commit, listing


def _cached_commit(repository: Repository, revision: str) -> str | None:
    ref = repository.folder / "refs" / revision
    commit = ref.read_text(errors="replace").strip() if ref.is_file() else ""
    return commit if COMMIT.fullmatch(commit) else None


def _cached_listing(repository: Repository, commit: str) -> Listing:
    """The file list that `snapshot_download` leaves beside a snapshot, if there is one."""
    try:
        files = json.loads((repository.folder / "trees" / f"{commit}.json").read_bytes())["files"]
        return {
            name: (file["lfs_sha256"], file["size"]) if "lfs_sha256" in file else None
            for name, file in files.items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _identify(
    repository: Repository, commit: str, listing: Listing, memo: Memo, progress: Progress
) -> dict[str, dict]:
    def fetch(name: str) -> Path:
        path = repository.snapshot(commit) / name
        if not path.exists():
            repository.download(commit, name, progress)
        return path

    def by_content(name: str) -> tuple[str, int]:
        path = fetch(name)
        return memo.file_digest(path, progress), path.stat().st_size

    def by_metadata(name: str) -> tuple[str, int]:
        return listing[name] or repository.identify(commit, name) or by_content(name)

    small, weights = select_files(repository.name, listing, fetch)
    try:
        with ThreadPoolExecutor(8) as pool:
            found = [*pool.map(by_content, small), *pool.map(by_metadata, weights)]
    except OSError as error:
        raise StageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    identities = dict(zip([*small, *weights], found, strict=True))
    return {
        "files": {name: identities[name][0] for name in small},
        "weights": {name: identities[name][0] for name in weights},
        "sizes": {name: size for name, (_, size) in identities.items()},
    }
