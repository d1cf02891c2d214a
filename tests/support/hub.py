"""A stand-in for the Hub, which serves a folder on loopback under any repository's name."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils._http import hf_request_event_hook

NAME, COMMIT, WEIGHTS, LISTING = "Owner/Name", "a" * 40, "model.safetensors", "listing"
HTML = (200, "")
"""As a refusal, this is the page of a proxy that wants a login."""


def configure(monkeypatch, **settings):
    """Give huggingface_hub these settings, here and in child processes. It reads them when it is imported."""
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, "ENDPOINT" if name == "HF_ENDPOINT" else name, value)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        name = path.partition("/resolve/")[2].partition("/")[2] or LISTING
        hub.requests.append((self.command, name, self.headers["Range"]))
        if failures := hub.failures.get((self.command, name)):
            self.answer(failures.pop(), b"{}", {"Retry-After": 7})
        elif hub.refusal:
            self.answer(hub.refusal[0], b"<html>Log in</html>", {"X-Error-Code": hub.refusal[1]})
        elif path.startswith("/xet"):
            self.answer(403, b"{}")
        elif "/xet-read-token/" in path:
            self.send_xet_token()
        elif "/tree/" in path:
            sizes = {f["rfilename"]: (hub.folder / f["rfilename"]).stat().st_size for f in hub.listing()}
            files = [{"type": "file", "path": f, "oid": "0" * 40, "size": size} for f, size in sizes.items()]
            self.answer(200, json.dumps(files).encode())
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": NAME, "sha": hub.commit, "siblings": hub.listing()}).encode())
        elif not (hub.folder / name).is_file():
            self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        else:
            self.send_file((hub.folder / name).read_bytes())

    do_HEAD = do_POST = do_GET

    def send_file(self, data):
        hub = self.server
        headers = {"X-Repo-Commit": hub.commit, "ETag": f'"{hub.digest(data)}"'}
        if hub.uses_xet:
            route = f"{hub.url}/api/models/{NAME}/xet-read-token/{hub.commit}"
            headers |= {"X-Xet-Hash": "1" * 64, "X-Xet-Refresh-Route": route}
        if self.headers["Range"] and not hub.mirror:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            self.answer(206, data[first : last + 1], headers)
        else:
            self.answer(200, data[:-1] + b"!" if hub.damages else data, headers)

    def send_xet_token(self):
        url, expiry = f"{self.server.url}/xet", int(time.time()) + 3600
        headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "dummy", "X-Xet-Token-Expiration": expiry}
        self.answer(200, json.dumps({"casUrl": url, "accessToken": "dummy", "exp": expiry}).encode(), headers)

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """As a `mirror`, it lists no digests and ignores ranges. If it `masks`, the weights' digest is stars.

    `failures` holds the statuses with which a method and a file are answered, before they succeed.
    `waits` holds the seconds that the client would have slept.
    """

    commit, refusal, mirror, damages, masks, uses_xet = COMMIT, None, False, False, False, False
    request_queue_size = 32

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.failures, self.waits = [], {}, []

    def digest(self, data):
        masked = self.masks and data == (self.folder / WEIGHTS).read_bytes()
        return "*" * 64 if masked else hashlib.sha256(data).hexdigest()

    def listing(self):
        files = []
        for path in filter(lambda path: path.is_file(), self.folder.rglob("*")):
            files.append({"rfilename": path.relative_to(self.folder).as_posix()})
            if path.suffix in (".safetensors", ".gguf") and not self.mirror:
                data = path.read_bytes()
                files[-1]["lfs"] = {"sha256": self.digest(data), "size": len(data), "pointerSize": 1}
        return files

    def handle_error(self, *_):
        """A client that has read enough hangs up."""


def only_on_loopback(request):
    assert request.url.host == "127.0.0.1", f"{request.url} is not the stand-in's"
    return hf_request_event_hook(request)


@contextmanager
def serving(folder, cache, monkeypatch):
    """Serve the folder, and point huggingface_hub at it and at an empty cache."""
    with Hub(folder) as server:
        configure(
            monkeypatch,
            HF_ENDPOINT=server.url,
            HF_HUB_CACHE=str(cache),
            HF_XET_CACHE=str(cache / "xet"),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
            HF_HUB_DISABLE_TELEMETRY=True,
        )
        for variable in ("NO_PROXY", "no_proxy"):
            monkeypatch.setenv(variable, "127.0.0.1")
        for module in ("huggingface_hub.utils._http", "stages.lib.models.checkpoints.hub_client"):
            monkeypatch.setattr(
                f"{module}.time", SimpleNamespace(**vars(time) | {"sleep": server.waits.append})
            )
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.utils._http.hf_request_event_hook", only_on_loopback)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()
