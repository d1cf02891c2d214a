"""Makes the requests to the Hub. Only this module imports huggingface_hub, whose errors become ours."""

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


@dataclass(frozen=True)
class FileIdentity:
    """What a file is known by."""

    sha256: str
    size: int


Listing = dict[str, FileIdentity | None]
"""A commit's files, each with its identity where the Hub tells it."""


def listed_identity(sha256: object, size: object) -> FileIdentity | None:
    """Return the identity that a server lists. A malformed one, such as a masked digest, counts as none."""
    if isinstance(sha256, str) and _SHA256.fullmatch(sha256) and isinstance(size, int) and size > 0:
        return FileIdentity(sha256, size)
    return None


class UnreachableError(InputError):
    """The Hub did not answer, or may not be asked."""


@dataclass(frozen=True)
class Repository:
    """A model's repository on the Hub, and its folder in the Hub cache."""

    name: str
    cache: Path
    endpoint: str | None

    @property
    def folder(self) -> Path:
        return self.cache / f"models--{self.name.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def list_files(self, revision: str) -> tuple[str, Listing]:
        """Return the commit that a revision means, and its files."""
        with self._client(f"revision {revision}") as hub:
            info = hub.HfApi(self.endpoint).model_info(
                self.name, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
            )
        if not COMMIT.fullmatch(info.sha or ""):
            raise StageError(f"The Hub named no commit for {self.name} at {revision}. Check HF_ENDPOINT.")
        files = info.siblings or []
        return info.sha, {
            file.rfilename: file.lfs and listed_identity(file.lfs.sha256, file.lfs.size) for file in files
        }

    def identify(self, commit: str, name: str) -> FileIdentity | None:
        """Ask for a file's identity without fetching it. The ETag of a large file is its SHA-256."""
        with self._client(name) as hub:
            url = hub.hf_hub_url(self.name, name, revision=commit, endpoint=self.endpoint)
            file = hub.get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS, endpoint=self.endpoint)
        return listed_identity(file.etag, file.size)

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

    def download(self, commit: str, name: str, progress: Progress) -> None:
        """Fetch a file into the Hub cache. The client checks only its size."""
        with self._client(name) as hub, ExitStack() as tasks:
            hub.hf_hub_download(
                self.name,
                name,
                revision=commit,
                cache_dir=self.cache,
                endpoint=self.endpoint,
                tqdm_class=_bar(hub.utils.tqdm, f"Downloading {name}", progress, tasks),
            )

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
    """Return a tqdm class that reports to `progress`, since the client reports to nothing else."""

    class Bar(base):
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, disable=True)
            self.advance = tasks.enter_context(progress.task(label, total, "bytes"))
            self.advance(initial)

        def update(self, n: float = 1) -> None:
            self.advance(int(n))

    return Bar
