"""A checkpoint on the Hub. It is identified by digests before any weights arrive, and is usable offline."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from stages.errors import InputError, StageError
from stages.lib.models.checkpoints.files import CONFIG, select_files
from stages.lib.models.checkpoints.folder import Checkpoint, Memo, open_folder, stamps_of
from stages.lib.models.checkpoints.hub_client import (
    COMMIT,
    FileIdentity,
    Listing,
    Repository,
    UnreachableError,
    listed_identity,
)
from stages.lib.models.checkpoints.verification import Verifier
from stages.progress import Progress
from stages.records import Record, RecordError

REPOSITORY_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class HubCheckpoint(Checkpoint):
    """A snapshot in the Hub cache, whose files are fetched and verified when they are first read.

    Keys name a weight file by the digest that the Hub lists, so a cache hit neither fetches nor hashes it.
    """

    repository: Repository
    verifier: Verifier = field(compare=False)

    def path(self, name: str, progress: Progress) -> Path:
        path = self.root / name
        if not path.exists():
            self.repository.download(self.root.name, name, progress)
            if not self._is_intact(name, progress):
                path.resolve().unlink()
                path.unlink(missing_ok=True)
                raise StageError(
                    f"{name} of {self.repository.name} arrived damaged, and was deleted. Build again."
                )
        elif name not in self.stamps and not self._is_intact(name, progress):
            raise _not_the_hubs(path, "SHA-256")
        return path

    def peek(self, name: str, offset: int, size: int, progress: Progress) -> bytes:
        if (self.root / name).exists():
            return super().peek(name, offset, size, progress)
        return self.repository.read_range(self.root.name, name, offset, size)

    def check_unchanged(self) -> None:
        super().check_unchanged()
        for name in self.weights:
            if (self.root / name).exists():
                self.path(name, Progress())

    def _is_intact(self, name: str, progress: Progress) -> bool:
        return self.verifier.has_digest(name, self.weights.get(name) or self.files[name], progress)


@dataclass(frozen=True)
class _CommitFiles(Record):
    """The files of one commit that make up its checkpoint."""

    small: dict[str, FileIdentity]
    weights: dict[str, FileIdentity]
    hashed_here: tuple[str, ...]
    """The files for which the Hub gave no digest, so that they are known by their local content."""


def open_hub(name: str, revision: str | None, memo: Memo, progress: Progress) -> Checkpoint:
    """Open a repository at a revision. Once a commit is known, opening it again needs no request."""
    repository = Repository(name, _hub_cache(), os.environ.get("HF_ENDPOINT"))
    commit, listing = _resolve(repository, revision or "main", memo, progress)
    root, label = repository.snapshot(commit), f"{name}@{commit[:8]}"
    key = f"hub-files-2:{name}@{commit}"
    try:
        known = _CommitFiles.parse(memo.get(key) or "")
    except RecordError:
        try:
            listing = listing or _cached_listing(repository, commit) or repository.list_files(commit)[1]
            known = _identify(repository, commit, listing, memo, progress)
        except UnreachableError:
            if not (root / CONFIG).exists():
                raise
            return replace(open_folder(root, label, memo, progress), revision=commit)
        memo.set(key, known.encode().decode())
    identities = known.small | known.weights
    # People do edit a downloaded config.json, and transformers then reads their edit.
    stamps = stamps_of(root, known.hashed_here)
    identities |= {file: _by_content(root / file, memo, progress) for file in stamps}
    for file, (size, *_) in stamps_of(root, known.weights).items():
        if size != identities[file].size:
            raise _not_the_hubs(root / file, "size")
    return HubCheckpoint(
        label=label,
        revision=commit,
        files={file: identities[file].sha256 for file in known.small},
        weights={file: identities[file].sha256 for file in known.weights},
        root=root,
        sizes={file: identity.size for file, identity in identities.items()},
        stamps=stamps,
        repository=repository,
        verifier=Verifier(root, memo),
    )


def _not_the_hubs(path: Path, measure: str) -> InputError:
    """Return the refusal of a local file. It is not replaced, because someone may have meant the change."""
    return InputError(
        f"{path.resolve()} is not the Hub's {path.name}: its {measure} differs. "
        "Delete it, and the next build fetches it again."
    )


def _hub_cache() -> Path:
    """Return where huggingface_hub keeps its files. Asking it would cost a no-op build its import."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(cache)).expanduser().absolute()


def _resolve(repository: Repository, revision: str, memo: Memo, progress: Progress) -> tuple[str, Listing]:
    """Return the commit that a revision means now, and its files if asking brought them too."""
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
    """Return the file list that `snapshot_download` leaves beside a snapshot, or an empty one."""
    try:
        files = json.loads((repository.folder / "trees" / f"{commit}.json").read_bytes())["files"]
        return {
            name: listed_identity(file.get("lfs_sha256"), file.get("size")) for name, file in files.items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def _by_content(path: Path, memo: Memo, progress: Progress) -> FileIdentity:
    try:
        return FileIdentity(memo.file_digest(path, progress), path.stat().st_size)
    except OSError as error:
        raise StageError(f"Cannot read {path}: {error.strerror}.") from error


def _identify(
    repository: Repository, commit: str, listing: Listing, memo: Memo, progress: Progress
) -> _CommitFiles:
    """Take the Hub's word for each weight file that it gives a digest, and fetch and hash the other files."""

    def fetch(name: str) -> Path:
        path = repository.snapshot(commit) / name
        if not path.exists():
            repository.download(commit, name, progress)
        return path

    small, weights = select_files(repository.name, listing, fetch)
    with ThreadPoolExecutor(8) as pool:
        told = pool.map(lambda name: listing[name] or repository.identify(commit, name), weights)
        found = {name: identity for name, identity in zip(weights, told, strict=True) if identity}
        others = tuple(name for name in (*small, *weights) if name not in found)
        found |= zip(
            others, pool.map(lambda name: _by_content(fetch(name), memo, progress), others), strict=True
        )
    return _CommitFiles(
        {name: found[name] for name in small}, {name: found[name] for name in weights}, others
    )
