"""Checks that a local file has the digest under which it is about to be used, and hashes it only once."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from stages.errors import StageError
from stages.lib.models.checkpoints.folder import Memo, Stamp, stamp_of
from stages.progress import Progress
from stages.records import RecordError, decode

_BLOCK_BYTES = 4 << 20


class Verifier:
    """Remembers the stamp that each file of one folder had when it was found to have its digest."""

    def __init__(self, root: Path, memo: Memo) -> None:
        self._root, self._key = root, f"verified-1:{root}"
        self._memo: Memo | None = memo
        self._verified: dict[str, tuple[str, Stamp]] = {}
        with suppress(RecordError):
            self._verified = decode(dict[str, tuple[str, Stamp]], memo.get(self._key))

    def __getstate__(self) -> dict[str, Any]:
        """Leave the memo behind. Another process gets what is known, and keeps its findings to itself."""
        return vars(self) | {"_memo": None}

    def has_digest(self, name: str, digest: str, progress: Progress) -> bool:
        """Return whether the file has this SHA-256. It is hashed unless its stamp is the verified one."""
        path = self._root / name
        try:
            stamp = stamp_of(path)
            if self._verified.get(name) == (digest, stamp):
                return True
            if _sha256(path, progress) != digest:
                return False
        except OSError as error:
            raise StageError(f"Cannot read {path}: {error.strerror}.") from error
        self._verified[name] = (digest, stamp)
        if self._memo is not None:
            self._memo.set(
                self._key, {file: [sha, list(at)] for file, (sha, at) in self._verified.copy().items()}
            )
        return True


def _sha256(path: Path, progress: Progress) -> str:
    digest = hashlib.sha256()
    with (
        path.open("rb") as file,
        progress.task(f"Checking {path.name}", path.stat().st_size, "bytes") as advance,
    ):
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            advance(len(block))
    return digest.hexdigest()
