"""Asks the Hub through huggingface_hub, whose settings and retries apply and whose errors become ours."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from stages.errors import InputError, StageError
from stages.progress import Progress

COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_WAITS_AFTER_SERVER_ERROR = (1, 2, 4)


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


class UnavailableError(InputError):
    """The Hub did not answer, refused, or may not be asked. What is already downloaded can still serve."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


@dataclass(frozen=True)
class Repository:
    """A model's repository on the Hub, and its folder in the Hub cache."""

    name: str
    cache: Path
    endpoint: str

    @classmethod
    def named(cls, name: str) -> Self:
        constants = hub_library().constants
        return cls(name, Path(constants.HF_HUB_CACHE).absolute(), constants.ENDPOINT)

    @property
    def folder(self) -> Path:
        return self.cache / f"models--{self.name.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def list_files(self, revision: str, *, retry: bool) -> tuple[str, Listing]:
        """Return the commit that a revision means, and its files.

        This is the request of `model_info`, which never retries. `list_repo_tree` does, but has no timeout.
        """
        with self._client(f"revision {revision}") as hub:
            hub.utils.validate_repo_id(self.name)
            response = hub.utils.http_backoff(
                "GET",
                f"{self.endpoint}/api/models/{self.name}/revision/{quote(revision, safe='')}",
                params={"blobs": True},
                headers=hub.utils.build_hf_headers(),
                timeout=hub.constants.HF_HUB_ETAG_TIMEOUT,
                **({} if retry else {"max_retries": 0}),
            )
            hub.utils.hf_raise_for_status(response)
            try:
                info = hub.ModelInfo(**response.json())
                if not COMMIT.fullmatch(info.sha):
                    raise ValueError("The answer names no commit.")
            except (ValueError, TypeError, KeyError) as error:
                raise hub.errors.FileMetadataError from error
        files = info.siblings or []
        return info.sha, {
            file.rfilename: file.lfs and listed_identity(file.lfs.sha256, file.lfs.size) for file in files
        }

    def identify(self, commit: str, name: str) -> FileIdentity | None:
        """Ask for a file's identity without fetching it. The ETag of a large file is its SHA-256."""
        with self._client(name) as hub:
            file = self._metadata(hub, commit, name)
        return listed_identity(file.etag, file.size)

    def read_range(self, commit: str, name: str, offset: int, size: int) -> bytes:
        with self._client(name) as hub:
            request = hub.utils.http_stream_backoff(
                "GET",
                hub.hf_hub_url(self.name, name, revision=commit, endpoint=self.endpoint),
                headers={**hub.utils.build_hf_headers(), "Range": f"bytes={offset}-{offset + size - 1}"},
                timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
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
        """Fetch a file into the Hub cache. The caller checks its digest, since the client does not."""
        with self._client(name) as hub:
            # The client retries a server error while it asks about a file, but not while it fetches it.
            for wait in _WAITS_AFTER_SERVER_ERROR:
                try:
                    return self._download_once(hub, commit, name, progress)
                except hub.errors.HfHubHTTPError as error:
                    if error.response.status_code < 500:
                        raise
                    time.sleep(wait)
            return self._download_once(hub, commit, name, progress)

    def _download_once(self, hub: Any, commit: str, name: str, progress: Progress) -> None:
        with ExitStack() as tasks:
            bar = _bar(hub.utils.tqdm, f"Downloading {name}", progress, tasks)
            try:
                hub.hf_hub_download(
                    self.name,
                    name,
                    revision=commit,
                    cache_dir=self.cache,
                    endpoint=self.endpoint,
                    tqdm_class=bar,
                )
            except Exception as error:
                # Xet's client raises only built-in classes. Those of the disk have an error number.
                own = hub.errors.HTTPError, hub.errors.LocalEntryNotFoundError, hub.errors.FileMetadataError
                is_explained = isinstance(error, own) or getattr(error, "errno", None)
                if is_explained or not self._comes_from_xet(hub, commit, name):
                    raise
                raise StageError(
                    f"Cannot fetch {name} of {self.name} from Xet, the Hub's storage: {_quoted(error)}. Let "
                    "your firewall reach Xet's hosts, or set HF_HUB_DISABLE_XET=1 to use plain HTTP."
                ) from error

    def _comes_from_xet(self, hub: Any, commit: str, name: str) -> bool:
        """Return whether the client fetches this file from Xet, and not over plain HTTP."""
        if hub.constants.HF_HUB_DISABLE_XET or not find_spec("hf_xet"):
            return False
        return self._metadata(hub, commit, name).xet_file_data is not None

    def _metadata(self, hub: Any, commit: str, name: str) -> Any:
        return hub.get_hf_file_metadata(
            hub.hf_hub_url(self.name, name, revision=commit, endpoint=self.endpoint),
            timeout=hub.constants.HF_HUB_ETAG_TIMEOUT,
            endpoint=self.endpoint,
            retry_on_errors=True,
        )

    @contextmanager
    def _client(self, wanted: str) -> Iterator[Any]:
        hub = hub_library()
        if hub.constants.is_offline_mode():
            raise self._unavailable(wanted, "the Hub is set to offline", "Unset HF_HUB_OFFLINE to fetch it.")
        from huggingface_hub import errors

        try:
            hub.get_session()
        except Exception as error:  # httpx raises whatever a bad proxy or certificate setting causes.
            cause = f"no connection can be set up ({_quoted(error)})"
            remedy = "Check HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE."
            if isinstance(error, ImportError):
                cause = "the SOCKS proxy that is set needs the package socksio"
                remedy = "Run `pip install socksio`, or unset the proxy, which is usually ALL_PROXY."
            raise self._unavailable(wanted, cause, remedy) from error
        try:
            yield hub
        except errors.RevisionNotFoundError as error:
            raise InputError(
                f"{self.name} has no {wanted} on the Hub. Check model.revision, or model.adapter_revision."
            ) from error
        except errors.HFValidationError as error:
            raise InputError(f"{self.name} is neither a folder nor a valid Hub id.") from error
        except (errors.HTTPError, errors.LocalEntryNotFoundError, errors.FileMetadataError) as error:
            cause_of_miss = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            raise self._unavailable(wanted, *_diagnosis(cause_of_miss or error, errors)) from error
        except OSError as error:
            raise StageError(f"Cannot fetch {wanted} of {self.name} into {self.cache}: {error}") from error

    def _unavailable(self, wanted: str, cause: str, remedy: str) -> UnavailableError:
        absent = f"{self.name} is not a folder, and its {wanted} is not downloaded"
        return UnavailableError(f"{absent}: {cause}. {remedy}", cause)


def hub_library() -> Any:
    """Return huggingface_hub with its telemetry off. It imports its parts lazily, so this costs little."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    return huggingface_hub


def _diagnosis(error: BaseException, errors: Any) -> tuple[str, str]:
    """Return the cause of a failed request, and the remedy."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated", "Accept its terms on the Hub, then run `hf auth login`."
    if isinstance(error, errors.FileMetadataError):
        return "something other than the Hub answers", "Check HF_ENDPOINT, and any proxy or login page."
    if status in (401, 403, 404):
        remedy = "Check the name; for a private model, run `hf auth login`."
        return f"the Hub does not offer it (HTTP {status})", remedy
    if status:
        return f"the Hub answers HTTP {status}", "Try again later, or give a local folder."
    remedy = "Check the network, or give a local folder."
    if "Timeout" in (kind := type(error).__name__):
        remedy = "Check the network, or raise HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT."
    return f"the Hub cannot be reached ({kind})", remedy


def _quoted(error: Exception) -> str:
    """Return an error's message without the parts of URLs that hold passwords and signatures."""
    return " ".join(re.sub(r"(?<=//)[^/\s]*@|\?[^\s)'\"]*", "", str(error)).split())[:300].rstrip(".")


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
