"""Servers to test against, on a free port of loopback: in a thread of this process, or as the command."""

import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPConnection
from json import dumps, loads

import openai
from prometheus_client.parser import text_string_to_metric_families

from pipeline.server.access import Access
from pipeline.server.generation.model import LanguageModel
from pipeline.server.limits import Limits
from pipeline.server.listening import Server, bind
from pipeline.server.models import Identity, Models
from tests.pipeline.toy import heed_signals

PATIENCE_S = 120


@dataclass
class Running:
    port: int
    key: str = "none"
    process: subprocess.Popen | None = None
    banner: str = ""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @cached_property
    def client(self):
        http = openai.DefaultHttpxClient(trust_env=False)  # No proxy stands between us and loopback.
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0, http_client=http)

    def send(self, path, body=None, **headers):
        """Start a request, and return its connection. A dict is sent as JSON."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        data = dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json", **headers}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def fetch(self, path, body=None, **headers):
        """Return the status and the body, which is read if it is JSON."""
        with self.send(path, body, Connection="close", **headers).getresponse() as response:
            text = response.read().decode()
            return response.status, loads(text) if "json" in response.headers["content-type"] else text

    def named_events(self, path, body):
        """Return the documents of a stream in which each event is named by its type."""
        status, text = self.fetch(path, body | {"stream": True})
        assert status == 200, text
        events = [re.fullmatch(r"event: (.+)\ndata: (.+)", each).groups() for each in text.split("\n\n")[:-1]]
        assert all(loads(data)["type"] == name for name, data in events)
        return [loads(data) for _, data in events]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = [each for family in families for each in family.samples if each.name == f"pipeline_{name}"]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def is_idle(self):
        gauges = ("answers_admitted", "answers_running", "answers_waiting", "body_bytes")
        return not any(map(self.metric, gauges))

    def connect(self, data=b""):
        """Return a socket that has sent these bytes. It takes little of a response that is not read."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE_S)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection


def anthropic_client(server):
    import anthropic  # Most users of this module are spared that.

    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=server.key, max_retries=0, http_client=http)


def raw_request(path, body, length=None):
    """Return the bytes of a POST. With `length`, it announces that many bytes instead of the body's."""
    data = dumps(body).encode() if isinstance(body, dict) else body
    return f"POST {path} HTTP/1.1\r\nContent-Length: {length or len(data)}\r\n\r\n".encode() + data


def read_to_end(connection):
    """Return what a socket receives until the server closes it."""
    received = b""
    with connection, suppress(ConnectionResetError):
        while data := connection.recv(2**16):
            received += data
    return received


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "It never came true."
        time.sleep(0.01)


@contextmanager
def in_thread(program, access=None, limits=None, **options):
    """Serve a program that generates, under the name "tiny"."""
    limits = limits or Limits()
    with serving(
        Models([LanguageModel(program, Identity("tiny"), limits, **options)]), access, limits
    ) as server:
        yield server


@contextmanager
def serving(models, access=None, limits=None):
    access = access or Access()
    server = Server(models, limits or Limits(), access)
    with bind("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**15)  # A short reply can fill it.
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Running(listener.getsockname()[1], *access.keys[:1])
        finally:
            server.should_exit = True
            thread.join(PATIENCE_S)


@contextmanager
def as_command(*arguments, stderr=None, start=(sys.executable, "-m", "pipeline")):
    """Run `python -m pipeline` with these arguments, which start with `serve`. Any --port gives way."""
    command = [*start, *map(str, arguments), "--port=0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=stderr, text=True, preexec_fn=heed_signals
    ) as process:
        try:
            banner = process.stdout.readline()
            found = re.search(r"http://127\.0\.0\.1:(\d+)/v1", banner)
            assert found, "The server did not start."
            running = Running(int(found[1]), process=process, banner=banner)
            assert running.fetch("/health")[0] == 200
            yield running
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE_S) == 0
        finally:
            process.kill()
