"""Runs the application on a socket, with uvicorn, until a signal comes."""

import asyncio
import ipaddress
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import current_thread, main_thread
from types import FrameType

import uvicorn

from pipeline.server.access import Access
from pipeline.server.app import create_app
from pipeline.server.connections import Connection
from pipeline.server.endpoint import Core
from pipeline.server.limits import Limits
from pipeline.server.models import Models
from stages.errors import InputError


def bind(host: str, port: int) -> socket.socket:
    """Return a socket that has the address. It refuses connections until the server runs."""
    if not 0 <= port <= 65535:
        raise InputError(f"--port is {port}. Give 1 to 65535, or 0 for any free port.")
    if not host:  # The system would take it for every address.
        raise InputError("--host is empty. Give an address, such as 0.0.0.0 for all of this machine's.")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:  # The second is for a name that is no host's.
        listener.close()
        raise InputError(
            f"Cannot listen on {host}, port {port} ({error}). Change --host or --port."
        ) from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


class Server(uvicorn.Server):
    """At SIGTERM, SIGHUP or Ctrl-C it stops listening, and lets its requests finish. A second drops them."""

    def __init__(self, models: Models, limits: Limits, access: Access) -> None:
        core = Core(models, limits)
        config = uvicorn.Config(
            create_app(core, access),
            http=partial(Connection, timeout_s=limits.client_timeout_s, requests=core.unparsed.capacity),  # type: ignore[arg-type]
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=75,  # Longer than clients and proxies keep theirs, so none finds it closed.
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        with super().capture_signals():
            # nohup has SIGHUP ignored.
            if current_thread() is not main_thread() or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
                yield
                return
            before = signal.signal(signal.SIGHUP, self.handle_exit)
            try:
                yield
            finally:
                signal.signal(signal.SIGHUP, before)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler would raise the signal again at the end, though nothing has gone wrong.
        if self.should_exit and sig != signal.SIGHUP:  # A terminal that closes may send that twice.
            asyncio.get_running_loop().call_soon_threadsafe(self._drop_connections)
        self.should_exit = True

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
