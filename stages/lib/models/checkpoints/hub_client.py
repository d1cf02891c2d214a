"""Requests to the Hub. Only these import huggingface_hub, and its errors become ours here."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.errors import InputError, StageError
from stages.progress import Progress

COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_TIMEOUT_SECONDS = 15

Listing = dict[str, tuple[str, int] | None]
"""A commit's files, each with its SHA-256 and size where the Hub tells them."""


class UnreachableError(InputError):
    """The Hub did not answer, or may not be asked."""


@dataclass(frozen=True)
class Repository:
    name: str
    cache: Path
    endpoint: str | None

    @property
    def folder(self) -> Path:
        return self.cache / f"models--{self.name.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def list_files(self, revision: str) -> tuple[str, Listing]:
        with self._client(f"revision {revision}") as hub:
            info = hub.HfApi(self.endpoint).model_info(
                self.name, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
            )
        if not COMMIT.fullmatch(info.sha or ""):
            raise StageError(f"The Hub named no commit for {self.name} at {revision}. Check HF_ENDPOINT.")
        files = info.siblings or []
        return info.sha, {file.rfilename: file.lfs and (file.lfs.sha256, file.lfs.size) for file in files}

    def identify(self, commit: str, name: str) -> tuple[str, int] | None:
        """A large file's SHA-256, which is its ETag, and its size."""
        with self._client(name) as hub:
            url = hub.hf_hub_url(self.name, name, revision=commit, endpoint=self.endpoint)
            file = hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS, endpoint=self.endpoint)
        return (file.etag, file.size) if _SHA256.fullmatch(file.etag or "") and file.size else None

    def read_range(self, commit: str, name: str, offset: int, size: int) -> bytes:
        with self._client(name) as hub:
            url = hub.hf_hub_url(self.name, name, revision=commit, endpoint=self.endpoint)
            headers = {**hub.utils.build_hf_headers(), "Range": f"bytes={offset}-{offset + size - 1}"}
            request = hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            )
            with request as response:
                hub.utils.hf_raise_for_status(response)
                # A mirror that ignores ranges sends the whole file, of which the start is enough.
                start = 0 if response.status_code == 206 else offset
                data = bytearray()
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) >= start + size:
                        break
        return bytes(data[start : start + size])

    def download(self, commit: str, name: str, progress: Progress, digest: str | None = None) -> None:
        with self._client(name) as hub, ExitStack() as tasks:
            path = hub.hf_hub_download(
                self.name,
                name,
                revision=commit,
                cache_dir=self.cache,
                endpoint=self.endpoint,
                tqdm_class=_bar(hub.utils.tqdm, f"Downloading {name}", progress, tasks),
            )
        # The client checks only the size, and keys already name this digest.
        if digest and _digest(Path(path), progress) != digest:
            Path(path).resolve().unlink()
            Path(path).unlink(missing_ok=True)
            raise StageError(f"{name} of {self.name} arrived damaged, and was deleted. Build again.")

    @contextmanager
    def _client(self, wanted: str) -> Iterator[Any]:
        absent = f"{self.name} is not a folder, and its {wanted} is not downloaded"
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            raise UnreachableError(f"{absent}. Unset HF_HUB_OFFLINE to fetch it from the Hub.")
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        import huggingface_hub
        from huggingface_hub import errors

        try:
            yield huggingface_hub
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{self.name} has no {wanted} on the Hub. Check model.revision.") from error
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.name} is gated. Accept its terms on the Hub, then run `hf auth login`."
            ) from error
        except errors.HFValidationError as error:
            raise InputError(f"{self.name} is neither a folder nor a valid Hub id.") from error
        except (errors.HTTPError, errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                raise InputError(
                    f"{self.name} is not a folder, and the Hub does not offer it (HTTP {status}). "
                    "Check the name; for a private model, run `hf auth login`."
                ) from error
            cause = f"HTTP {status}" if status else type(error).__name__
            raise UnreachableError(
                f"{absent}. The Hub cannot be reached ({cause}): check the network, or give a local folder."
            ) from error
        except OSError as error:
            raise StageError(f"Cannot fetch {wanted} of {self.name} into {self.cache}: {error}") from error


def _bar(base: Any, label: str, progress: Progress, tasks: ExitStack) -> type:
    """The client reports progress only to a tqdm class."""

    class Bar(base):
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, disable=True)
            self.advance = tasks.enter_context(progress.task(label, total, "bytes"))
            self.advance(initial)

        def update(self, n: float = 1) -> None:
            self.advance(int(n))

    return Bar


def _digest(path: Path, progress: Progress) -> str:
    digest = hashlib.sha256()
    with (
        path.open("rb") as file,
        progress.task(f"Checking {path.name}", path.stat().st_size, "bytes") as advance,
    ):
        while block := file.read(4 << 20):
            digest.update(block)
            advance(len(block))
    return digest.hexdigest()
