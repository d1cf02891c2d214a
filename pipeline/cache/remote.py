"""A cache shared through fsspec. Whatever goes wrong with it, the build goes on without it.

<url>/v1/blobs/<sha256>        a file's content, stored once
<url>/v1/manifests/<key>.json  written last, so that it never names a blob that is not there
"""

import hashlib
import os
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pipeline.cache.manifest import MAX_BYTES, File, Manifest, ManifestError
from pipeline.cache.transfers import Transfers
from pipeline.graph.keys import FORMAT, Recipe, key_of
from stages.errors import InputError
from stages.lib.settings import CacheConfig
from stages.progress import Progress

BLOCK = 8 * 2**20
MAX_PARTS = 9000
"""S3 takes 10,000 parts for one object."""


class _DamagedError(Exception):
    pass


class Remote:
    def __init__(self, config: CacheConfig, progress: Progress) -> None:
        assert config.remote
        is_url = "://" in config.remote
        self.url = config.remote if is_url else str(Path(os.path.expanduser(config.remote)).absolute())  # noqa: PTH111
        _check_protocol(self.url)
        self._timeout_s = config.timeout_s
        self._progress = progress
        self._readable, self.writable = True, config.push
        self._damaged: set[str] = set()
        """Keys whose remote copy is bad, and is replaced by the next push."""

    def manifest(self, recipe: Recipe) -> Manifest | None:
        key, found = key_of(recipe), list[Manifest]()

        def read(_: Transfers) -> None:
            try:
                with self._files.open(self._manifest_path(key), "rb") as file:
                    manifest = Manifest.parse(file.read(MAX_BYTES + 1))
            except FileNotFoundError:
                return
            if manifest.recipe != recipe:
                raise _DamagedError("its manifest belongs to another entry")
            found.append(manifest)

        return found[0] if key not in self._damaged and self._read(key, [read]) and found else None

    def download(self, manifest: Manifest, folder: Path, label: str) -> bool:
        """Fill the folder with the entry's files, and say whether every byte was right."""
        jobs = [partial(self._download_file, file, folder, name) for name, file in manifest.files.items()]
        with self._progress.task(f"fetching {label}", manifest.size, "bytes") as advance:
            return self._read(manifest.key, jobs, advance)

    def push(self, manifest: Manifest, folder: Path, label: str, *, replace: bool = False) -> bool:
        """Whether the remote has the entry afterwards. `replace` writes it even if it is there."""
        if not self.writable:
            return False
        if not replace and self.manifest(manifest.recipe):
            return True
        replace = replace or manifest.key in self._damaged
        blobs = {file.sha256: (file, folder / name) for name, file in manifest.files.items()}
        jobs = [partial(self._upload_file, file, path, replace) for file, path in blobs.values()]
        data = manifest.to_bytes()
        last = partial(
            self._write, self._manifest_path(manifest.key), len(data), lambda file: file.write(data)
        )
        try:
            with self._progress.task(f"pushing {label}", manifest.size, "bytes") as advance:
                if self.writable:
                    Transfers(self._timeout_s, advance).run(jobs)
                    Transfers(self._timeout_s).run([lambda _: last()])
                    self._damaged.discard(manifest.key)
        except Exception as error:  # each file system has errors of its own
            self.writable = False
            self._warn(f"cannot be written ({_cause(error, self.url)}). Nothing more is pushed")
        return self.writable

    def _read(self, key: str, jobs: list[Any], advance: Callable[[int], None] | None = None) -> bool:
        try:
            if self._readable:
                Transfers(self._timeout_s, advance).run(jobs)
                return True
        except (_DamagedError, ManifestError) as error:
            self._damaged.add(key)
            self._warn(f"has a bad copy of {key}: {error}. That entry is not used")
        except Exception as error:  # each file system has errors of its own
            self._readable = self.writable = False
            self._warn(f"cannot be read ({_cause(error, self.url)}). Going on without it")
        return False

    def _download_file(self, file: File, folder: Path, name: str, transfers: Transfers) -> None:
        digest, size, path = hashlib.sha256(), 0, folder / name
        try:
            source = self._files.open(self._blob_path(file), "rb", block_size=BLOCK, cache_type="none")
        except FileNotFoundError as error:
            raise _DamagedError(f"{name} is missing") from error
        transfers.advance(0)
        path.parent.mkdir(parents=True, exist_ok=True)
        with source, path.open("xb") as target:
            while size <= file.size and (block := source.read(BLOCK)):
                transfers.advance(len(block))
                digest.update(block)
                size += target.write(block)
        if (size, digest.hexdigest()) != (file.size, file.sha256):
            raise _DamagedError(f"{name} does not match its digest")
        if file.executable:
            path.chmod(path.stat().st_mode | 0o111)

    def _upload_file(self, file: File, path: Path, replace: bool, transfers: Transfers) -> None:
        def copy(target: Any) -> None:
            with path.open("rb") as source:
                while block := source.read(BLOCK):
                    target.write(block)
                    transfers.advance(len(block))

        blob = self._blob_path(file)
        if not replace and self._files.exists(blob) and self._files.size(blob) == file.size:
            transfers.advance(file.size)
        else:
            self._write(blob, file.size, copy)

    def _write(self, path: str, size: int, fill: Callable[[Any], object]) -> None:
        """An object store shows a file only once it is whole. Elsewhere a rename does that."""
        files = self._files
        if not files.async_impl:
            draft = f"{path}.{os.urandom(4).hex()}.partial"
            files.makedirs(path.rpartition("/")[0], exist_ok=True)
            with files.open(draft, "wb") as file:
                fill(file)
            files.mv(draft, path)
            return
        file = files.open(path, "wb", block_size=max(BLOCK, size // MAX_PARTS))
        try:
            fill(file)
        except BaseException:
            file.closed = True  # closing it would store the part that has been written, as if it were all
            file.discard()
            raise
        file.close()

    @cached_property
    def _location(self) -> tuple[Any, str]:
        """Made on first use, which has a time limit, since some file systems connect at once."""
        import fsspec

        files, root = fsspec.url_to_fs(self.url, use_listings_cache=False, skip_instance_cache=True)
        return files, f"{root.rstrip('/')}/v{FORMAT}"

    @property
    def _files(self) -> Any:
        return self._location[0]

    def _manifest_path(self, key: str) -> str:
        return f"{self._location[1]}/manifests/{key}.json"

    def _blob_path(self, file: File) -> str:
        return f"{self._location[1]}/blobs/{file.sha256}"

    def _warn(self, what: str) -> None:
        self._progress.note(f"Warning: the remote cache {redact(self.url)} {what}.")


def _check_protocol(url: str) -> None:
    import fsspec

    protocol = fsspec.core.split_protocol(url.rpartition("::")[2])[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        remedy = "Install the extra: pip install '.[s3]'" if protocol == "s3" else _cause(error, url)
        raise InputError(
            f"cache.remote is a {protocol}:// URL, which cannot be used here. {remedy}."
        ) from error


def redact(text: str) -> str:
    """Without the passwords and signatures that URLs can carry."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://([^\s/]*:\S*|[^\s/]*)@", "://", text))


def _cause(error: Exception, url: str) -> str:
    """A library may quote any piece of the URL, and without the scheme that `redact` looks for."""
    text = " ".join(str(error).split())
    found = re.findall(r"://[^/:]*:(\S+)@|://([^/:]+)@|\?(\S+)", url)
    for secret in (piece for groups in found for piece in re.split("[/?]", "".join(groups)) if piece):
        text = text.replace(secret, "***")
    return redact(text.rstrip(".")[:200] or type(error).__name__)
