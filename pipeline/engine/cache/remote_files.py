"""Reads and writes single files of a remote through fsspec, whether it is a folder or an object store."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.engine.cache.manifest import MAX_BYTES
from pipeline.engine.keys import FORMAT
from stages.errors import InputError, install_extra
from stages.progress import Advance

UPLOAD_BLOCK = 8 * 2**20
MAX_PARTS = 9000
"""S3 takes 10,000 parts for one object."""
STEP = 256 * 2**10
"""So many bytes are copied between two signs of life, where the file system gives none of its own."""
DRAFTS = "drafts"
DRAFT_AGE_S = 86400


class RemoteFiles:
    """Names are relative to `<url>/v<format>`, so the files of other formats are never touched."""

    def __init__(self, url: str) -> None:
        _check_protocol(url)
        self._url = url

    def read(self, name: str) -> bytes | None:
        """Return a small file's content, or None if there is no such file."""
        with contextlib.suppress(*self._absent), self._files.open(self._path(name), "rb") as file:
            return bytes(file.read(MAX_BYTES + 1))
        return None

    def size(self, name: str) -> int | None:
        with contextlib.suppress(*self._absent):
            return int(self._files.size(self._path(name)))
        return None

    def download(self, name: str, path: Path, advance: Advance) -> bool:
        """Copy a file, telling `advance` of bytes as they arrive. Return False if there is no such file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(*self._absent):
            if self._files.async_impl:
                # With several streams to a file, s3fs tells of nothing less than 50 MiB.
                options = {"max_concurrency": 1} if "s3" in self._files.protocol else {}
                self._files.get_file(self._path(name), str(path), callback=_callback(advance), **options)
                return True
            source = self._files.open(self._path(name), "rb", block_size=STEP, cache_type="none")
            with source, path.open("wb") as target:
                while block := source.read(STEP):
                    advance(target.write(block))
            return True
        return False

    def upload(self, path: Path, name: str, advance: Advance) -> None:
        def copy(target: Any) -> None:
            with path.open("rb") as source:
                while block := source.read(STEP):
                    target.write(block)
                    advance(len(block))

        self._write(name, path.stat().st_size, copy)

    def write(self, name: str, data: bytes) -> None:
        self._write(name, len(data), lambda file: file.write(data))

    def remove_old_drafts(self) -> None:
        """Remove what writers that were killed have left."""
        if self._files.async_impl:
            return
        with contextlib.suppress(OSError, NotImplementedError):
            for draft in self._files.ls(self._path(DRAFTS), detail=False):
                if time.time() - self._files.modified(draft).timestamp() > DRAFT_AGE_S:
                    self._files.rm_file(draft)

    def _write(self, name: str, size: int, fill: Callable[[Any], object]) -> None:
        """An object store shows a file only once it is whole. Elsewhere a rename does that."""
        files, path = self._files, self._path(name)
        if files.async_impl:
            file = files.open(path, "wb", block_size=max(UPLOAD_BLOCK, size // MAX_PARTS))
            try:
                fill(file)
            except BaseException:
                file.closed = True  # Closing it would store the part that was written, as if it were all.
                file.discard()
                raise
            file.close()
            return
        draft = self._path(f"{DRAFTS}/{os.urandom(8).hex()}.partial")
        for each in (draft, path):
            files.makedirs(each.rpartition("/")[0], exist_ok=True)
        try:
            with files.open(draft, "wb") as file:
                fill(file)
            files.mv(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                files.rm_file(draft)
            raise

    @cached_property
    def _location(self) -> tuple[Any, str]:
        """It is made on first use, which has a time limit, since some file systems connect at once."""
        import fsspec

        files, root = fsspec.url_to_fs(self._url, use_listings_cache=False, skip_instance_cache=True)
        return files, f"{root.rstrip('/')}/v{FORMAT}"

    @property
    def _files(self) -> Any:
        return self._location[0]

    @property
    def _absent(self) -> tuple[type[OSError], ...]:
        """S3 answers 403 for an object that does not exist, unless the caller may list the bucket."""
        return (FileNotFoundError, PermissionError) if self._files.async_impl else (FileNotFoundError,)

    def _path(self, name: str) -> str:
        return f"{self._location[1]}/{name}"


def _callback(advance: Advance) -> Any:
    from fsspec.callbacks import Callback

    class Relay(Callback):
        def relative_update(self, inc: int = 1) -> None:
            advance(inc)

    return Relay()


def _check_protocol(url: str) -> None:
    import fsspec

    protocol = fsspec.core.split_protocol(url.rpartition("::")[2])[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        remedy = install_extra("s3") if protocol == "s3" else cause_of(error, url)
        raise InputError(
            f"cache.remote is a {protocol}:// URL, which cannot be used here. {remedy}."
        ) from error


def redact(text: str) -> str:
    """Return the text without the passwords and signatures that URLs can carry."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://([^\s/]*:\S*|[^\s/]*)@", "://", text))


def cause_of(error: Exception, url: str) -> str:
    """Return the error's message without secrets, which a library may quote apart from their URL."""
    text = " ".join(str(error).split())
    found = re.findall(r"://[^/:]*:(\S+)@|://([^/:]+)@|\?(\S+)", url)
    for secret in (piece for groups in found for piece in re.split("[/?]", "".join(groups)) if piece):
        text = text.replace(secret, "***")
    return redact(text.rstrip(".")[:200] or type(error).__name__)
