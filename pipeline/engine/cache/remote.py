"""A remote is a cache that machines share. Whatever goes wrong with it, the build goes on without it.

<url>/v2/blobs/<sha256>      a file's content, stored once
<url>/v2/recipes/<key>.json  written after its blobs, so that it never names one that is not there
<url>/v2/format.json         tells a remote that lacks an entry from an address that is mistyped
"""

import errno
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pipeline.engine.cache.index import hash_file
from pipeline.engine.cache.manifest import File, Manifest
from pipeline.engine.cache.recipes import RecipeRecord
from pipeline.engine.cache.remote_files import RemoteFiles, cause_of, redact
from pipeline.engine.cache.transfers import Transfers
from pipeline.engine.keys import FORMAT
from pipeline.engine.nodes import Node
from stages.progress import Advance, Progress
from stages.records import RecordError

MARKER = "format.json"
Transfer = Callable[[Transfers], None]


@dataclass(frozen=True)
class RemoteSettings:
    url: str
    """A URL, or an absolute path."""
    push: bool
    timeout_s: float
    push_private: bool = False


class Remote:
    def __init__(self, settings: RemoteSettings, progress: Progress) -> None:
        self.settings = settings
        self._files = RemoteFiles(settings.url)
        self._progress = progress
        self._readable, self.writable = True, settings.push
        self._has_checked_address = settings.push  # A push to a wrong address fails, and says so.
        self._has_pushed = False
        self._damaged: set[str] = set()
        """The keys whose remote copy is bad. The next push replaces it."""

    def withholds(self, node: Node) -> bool:
        """Return whether the node's artifact and its recipe must stay on this machine."""
        return node.is_private and not self.settings.push_private

    def manifest(self, key: str) -> Manifest | None:
        """Return the manifest of the artifact that the remote has for this key."""
        found = list[Manifest]()

        def read(_: Transfers) -> None:
            if (data := self._files.read(f"recipes/{key}.json")) is None:
                self._check_address()
                return
            record = RecipeRecord.parse(data)
            if record.key != key:
                raise RecordError("its record belongs to another entry")
            found.append(record.manifest)

        return found[0] if key not in self._damaged and self._read(key, [read]) and found else None

    def download(self, key: str, manifest: Manifest, folder: Path, label: str) -> bool:
        """Fetch the files that the folder lacks, and return whether every byte was right.

        A full disk is this machine's fault, so that is raised as an `OSError`.
        """
        missing = {name: file for name, file in manifest.files.items() if not (folder / name).exists()}
        calls = [partial(self._download_file, file, folder, name) for name, file in missing.items()]
        size = sum(file.size for file in missing.values())
        with self._progress.task(f"fetching {label}", size, "bytes") as advance:
            return self._read(key, calls, advance)

    def push(self, record: RecipeRecord, folder: Path, label: str, *, overwrite: bool = False) -> bool:
        """Return whether the remote has the artifact afterwards.

        If the key leads to other bytes there, it keeps doing so unless `overwrite` is set.
        """
        theirs = self.manifest(record.key) if self.writable and not overwrite else None
        if not self.writable or theirs == record.manifest:
            return self.writable
        overwrite = overwrite or record.key in self._damaged
        blobs = {file.sha256: (file, folder / name) for name, file in record.manifest.files.items()}
        calls = [partial(self._upload_file, file, path, overwrite) for file, path in blobs.values()]
        probe = partial(self._files.size, MARKER)
        try:
            with self._progress.task(f"pushing {label}", record.manifest.size, "bytes") as advance:
                Transfers(self.settings.timeout_s).run([self._begin_pushing])
                Transfers(self.settings.timeout_s, advance, probe).run(calls)
                if theirs is None:
                    Transfers(self.settings.timeout_s).run([partial(self._write_record, record)])
            self._damaged.discard(record.key)
        except Exception as error:  # Each file system has errors of its own.
            self.writable = False
            self._warn(f"cannot be written ({cause_of(error, self.settings.url)}). Nothing more is pushed")
        return self.writable

    def _read(self, key: str, calls: Sequence[Transfer], advance: Advance | None = None) -> bool:
        try:
            if self._readable:
                Transfers(self.settings.timeout_s, advance).run(calls)
                return True
        except RecordError as error:
            self._damaged.add(key)
            self._warn(f"has a bad copy of {key}: {error}. That entry is not used")
        except Exception as error:  # Each file system has errors of its own.
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._readable = self.writable = False
            self._warn(f"cannot be read ({cause_of(error, self.settings.url)}). Going on without it")
        return False

    def _check_address(self) -> None:
        if not self._has_checked_address:
            self._has_checked_address = True
            if self._files.size(MARKER) is None:
                self._warn(
                    "does not exist, may not be read, or holds nothing that this version wrote. "
                    "Check cache.remote and your credentials"
                )

    def _download_file(self, file: File, folder: Path, name: str, transfers: Transfers) -> None:
        path, received = folder / name, 0
        mismatch = RecordError(f"{name} does not match its digest")

        def advance(amount: int) -> None:
            nonlocal received
            received += amount
            if received > file.size:
                raise mismatch
            transfers.advance(amount)

        if not self._files.download(f"blobs/{file.sha256}", path, advance):
            raise RecordError(f"{name} is missing")
        if hash_file(path, Progress(), lambda _: transfers.advance(0)) != file.sha256:
            raise mismatch
        if file.executable:
            path.chmod(path.stat().st_mode | 0o111)

    def _begin_pushing(self, _: Transfers) -> None:
        if not self._has_pushed:
            self._has_pushed = True
            self._files.remove_old_drafts()
            if self._files.size(MARKER) is None:
                self._files.write(MARKER, json.dumps({"format": FORMAT}).encode())

    def _upload_file(self, file: File, path: Path, overwrite: bool, transfers: Transfers) -> None:
        blob = f"blobs/{file.sha256}"
        if not overwrite and self._files.size(blob) == file.size:
            transfers.advance(file.size)
        else:
            self._files.upload(path, blob, transfers.advance)

    def _write_record(self, record: RecipeRecord, _: Transfers) -> None:
        self._files.write(f"recipes/{record.key}.json", replace(record, subject=None).encode())

    def _warn(self, what: str) -> None:
        self._progress.note(f"Warning: the remote cache {redact(self.settings.url)} {what}.")
