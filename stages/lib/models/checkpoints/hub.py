"""A checkpoint on the Hub. It is identified by digests before any weights arrive, and is usable offline."""

import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from stages.errors import InputError, StageError
from stages.lib.models.checkpoints.files import ADAPTER_CONFIG, CONFIG, is_gguf, select_files
from stages.lib.models.checkpoints.folder import Checkpoint, Location, Memo, names_in, stamps_of
from stages.lib.models.checkpoints.hub_client import (
    COMMIT,
    FileIdentity,
    Listing,
    Repository,
    UnavailableError,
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
            self.repository.download(str(self.revision), self.location.within(name), progress)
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
        return self.repository.read_range(str(self.revision), self.location.within(name), offset, size)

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


def open_hub(
    location: Location, pinned: str | None, memo: Memo, progress: Progress, *, as_adapter: bool = False
) -> Checkpoint:
    """Open a repository at its revision, or at the `pinned` commit. A known commit needs no request."""
    opener = _Opener(Repository.named(location.source), location, as_adapter, memo, progress)
    commit, known = opener.resolve(pinned or location.revision or "main")
    root, repository = opener.root(commit), opener.repository
    identities = known.small | known.weights
    # People do edit a downloaded config.json, and transformers then reads their edit.
    stamps = stamps_of(root, known.hashed_here)
    identities |= {file: _by_content(root / file, memo, progress) for file in stamps}
    for file, (size, *_) in stamps_of(root, known.weights).items():
        if size != identities[file].size:
            raise _not_the_hubs(root / file, "size")
    return HubCheckpoint(
        label=f"{location}@{commit[:8]}",
        location=location,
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


@dataclass(frozen=True)
class _Opener:
    """Finds the commit and the files of a location: from the memo, the Hub, or what is downloaded."""

    repository: Repository
    location: Location
    as_adapter: bool
    memo: Memo
    progress: Progress

    def root(self, commit: str) -> Path:
        return self.repository.snapshot(commit) / self.location.within("")

    def resolve(self, revision: str) -> tuple[str, _CommitFiles]:
        """Return the commit that a revision means now, and the checkpoint's files in it."""
        is_commit = bool(COMMIT.fullmatch(revision))
        if is_commit and (known := self._remembered(revision)):
            return revision, known
        last = revision if is_commit else self._last_commit(revision)
        try:
            # Like huggingface_hub, this waits for the Hub only if there is no download to fall back on.
            with self.progress.task(f"Asking the Hub for {self.repository.name}"):
                commit, listing = self.repository.list_files(revision, retry=not self._is_downloaded(last))
        except UnavailableError as error:
            if not last or not (known := self._remembered(last) or self._as_downloaded(last)):
                raise
            which = "" if is_commit else f", the last known commit of {revision}"
            self.progress.note(
                f"Using the download of {self.location} at {last[:8]}{which}, because {error.cause}."
            )
            return last, known
        if not (known := self._remembered(commit)):
            known = self._identify(commit, self._in_subfolder(listing), may_ask=True)
            self.memo.set(self._files_key(commit), known.encode().decode())
        if not is_commit:
            self.memo.set(self._revision_key(revision), commit)
            _write_ref(self.repository, revision, commit)
        return commit, known

    def _files_key(self, commit: str) -> str:
        asked = [
            self.repository.name,
            commit,
            self.location.within(self.location.gguf_file or ""),
            self.as_adapter,
        ]
        return f"hub-files-4:{json.dumps(asked)}"

    def _revision_key(self, revision: str) -> str:
        return f"hub-revision-1:{self.repository.name}@{revision}"

    def _remembered(self, commit: str) -> _CommitFiles | None:
        try:
            return _CommitFiles.parse(self.memo.get(self._files_key(commit)) or "")
        except RecordError:
            return None

    def _last_commit(self, revision: str) -> str | None:
        """Return what the revision last meant to a build, or else to any other user of the Hub cache."""
        return self.memo.get(self._revision_key(revision)) or _read_ref(self.repository, revision)

    def _is_downloaded(self, commit: str | None) -> bool:
        root, gguf_file = self.root(str(commit)), self.location.gguf_file
        present = names_in(root) if commit and root.is_dir() else set()
        if gguf_file:
            return gguf_file in present
        return bool(present & {CONFIG, ADAPTER_CONFIG}) or any(map(is_gguf, present))

    def _as_downloaded(self, commit: str) -> _CommitFiles | None:
        """Return the files that another tool has downloaded, if it has. The Hub may hold more."""
        if not self._is_downloaded(commit):
            return None
        listed = self._in_subfolder(_cached_listing(self.repository, commit))
        present = {name: listed.get(name) for name in names_in(self.root(commit))}
        return self._identify(commit, present, may_ask=False)

    def _in_subfolder(self, listing: Listing) -> Listing:
        prefix = self.location.within("_").removesuffix("_")
        return {name.removeprefix(prefix): each for name, each in listing.items() if name.startswith(prefix)}

    def _identify(self, commit: str, listing: Listing, *, may_ask: bool) -> _CommitFiles:
        """Take the Hub's word for each weight file that it gives a digest, and fetch and hash the others."""
        repository, within = self.repository, self.location.within

        def fetch(name: str) -> Path:
            path = self.root(commit) / name
            if not path.exists():
                repository.download(commit, within(name), self.progress)
            return path

        def told(name: str) -> FileIdentity | None:
            return listing[name] or (repository.identify(commit, within(name)) if may_ask else None)

        def hashed(name: str) -> FileIdentity:
            return _by_content(fetch(name), self.memo, self.progress)

        small, weights = select_files(
            str(replace(self.location, gguf_file=None)),
            listing,
            fetch,
            gguf_file=self.location.gguf_file,
            as_adapter=self.as_adapter,
        )
        with ThreadPoolExecutor(8) as pool:
            found = {name: each for name, each in zip(weights, pool.map(told, weights), strict=True) if each}
            others = tuple(name for name in (*small, *weights) if name not in found)
            found |= zip(others, pool.map(hashed, others), strict=True)
        return _CommitFiles(
            {name: found[name] for name in small}, {name: found[name] for name in weights}, others
        )


def _read_ref(repository: Repository, revision: str) -> str | None:
    ref = repository.folder / "refs" / revision
    commit = ref.read_text(errors="replace").strip() if ref.is_file() else ""
    return commit if COMMIT.fullmatch(commit) else None


def _write_ref(repository: Repository, revision: str, commit: str) -> None:
    """Let other tools find the download offline. huggingface_hub writes no ref for a download by commit."""
    ref = repository.folder / "refs" / revision
    with suppress(OSError):  # A shared Hub cache may be read-only.
        if _read_ref(repository, revision) != commit and ".." not in revision and revision[0] != "/":
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = ref.with_name(f"{ref.name}.{uuid.uuid4().hex[:8]}.tmp")
            draft.write_text(commit)
            draft.replace(ref)


def _cached_listing(repository: Repository, commit: str) -> Listing:
    """Return the file list that `snapshot_download` leaves beside a snapshot, or an empty one.

    `get_cached_repo_tree` reads the same file, but leaves out the digests.
    """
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
