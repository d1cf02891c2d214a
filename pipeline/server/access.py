"""Decides who may call the server: by API key, and by where a browser says that a request comes from.

Any web page can make its visitor's browser send requests to a port of the visitor's machine. The browser
then names the page in `Origin`. A page can also point its own domain at this machine (DNS rebinding), which
shows in `Host`.
"""

import ipaddress
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from pipeline.server.errors import ApiError
from pipeline.server.records import Record

ANY = "*"
ID_HEADERS = ("x-request-id", "request-id")
"""OpenAI's clients read a request's id from the first, and Anthropic's from the second."""
_LOCAL_NAME = r"([a-z0-9-]+\.)*localhost"
_LOCAL_ORIGIN = rf"[a-z][a-z0-9+.-]*://({_LOCAL_NAME}|127(\.[0-9]+){{3}}|\[::1\])(:[0-9]+)?"


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = field(default=(), repr=False)
    """A client must send one of these, if there are any."""
    hosts: Sequence[str] = ()
    """The names by which a server without keys may be called, besides localhost and IP addresses."""
    origins: Sequence[str] = ()
    """The web pages that may call it, besides those of this machine."""


class Gate:
    """This middleware refuses the callers that `Access` leaves out, and answers CORS for the others.

    It puts the caller's key, or None, in the scope's `auth`.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        # A browser sends its preflight request without the key, so CORS comes before the key's check.
        self._cors = CORSMiddleware(
            self._check_key,
            allow_origins=access.origins,
            allow_origin_regex=_LOCAL_ORIGIN,
            allow_methods=("GET", "POST"),
            allow_headers=(ANY,),
            allow_private_network=True,
            expose_headers=("Retry-After", *ID_HEADERS),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = re.sub(r":[0-9]*\Z", "", headers.get("host", "")).lower(), headers.get("origin")
        app: ASGIApp = self._cors
        refusal = Record.of(scope).refusal
        if not self._allows_host(host):
            message = f"This server does not answer to the name {host!r}. Start it with --allow-host NAME."
            app = refusal(ApiError(message, status=403, code="host_not_allowed"))
        elif origin is not None and not self._cors.is_allowed_origin(origin):
            message = f"Pages of {origin!r} may not call this server. Start it with --allow-origin ORIGIN."
            app = refusal(ApiError(message, status=403, code="origin_not_allowed"))
        await app(scope, receive, send)

    def _allows_host(self, host: str) -> bool:
        # A page that rebinds its domain has no key. So with keys, a proxy may pass on whatever name it has.
        if self._access.keys or {host, ANY} & {*self._access.hosts} or re.fullmatch(_LOCAL_NAME, host):
            return True
        try:
            ipaddress.ip_address(host.strip("[]"))
        except ValueError:
            return not host  # A browser always names one, but a load balancer's check may not.
        return True

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        matches = [
            key
            for token in given
            for key in self._access.keys
            if secrets.compare_digest(token.strip().encode(), key.encode())
        ]
        if matches or not self._access.keys or scope["path"] == "/health":
            await self._app({**scope, "auth": next(iter(matches), None)}, receive, send)
        else:
            message = "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
            refusal = Record.of(scope).refusal(ApiError(message, status=401, code="invalid_api_key"))
            await refusal(scope, receive, send)
