"""The console's HTTP side: who may ask, the static files, and errors as statuses."""

import hmac
import ipaddress
import secrets
import socket
from collections.abc import Callable, Iterable
from importlib.resources import files
from urllib.parse import urlsplit

import msgspec
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import request_response

from deadreckon.client.control import ControlClient
from deadreckon.console.api import ConsoleApi
from deadreckon.errors import DeadreckonError, Forbidden, NotFound, Unauthenticated
from deadreckon.host import web_server
from deadreckon.log import outages
from deadreckon.schemas import limits

_HEADERS = {
    # With Trusted Types and no policy, the browser refuses every way to turn a string into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_STATUSES = {"invalid": 400, "unauthenticated": 401, "forbidden": 403, "denied": 403, "not_found": 404, "refused": 409}


class _NoLink(Unauthenticated):
    """The page's own token is wrong, and not the one with which the console asks control."""


def _json(status: int, value: object) -> Response:
    return Response(msgspec.json.encode(value), status, _HEADERS, "application/json")


class ConsoleSite:
    def __init__(self, api: ConsoleApi, token: str, hosts: Iterable[str] = ()) -> None:
        self._api, self._credentials = api, f"Bearer {token}".encode()
        self._hosts = {"localhost", *(host.lower() for host in hosts)}
        self._files = {
            f"/{file.name}": Response(file.read_bytes(), 200, _HEADERS, kind)
            for file in (files(__package__) / "static").iterdir()
            if (kind := _TYPES.get(file.name.rpartition(".")[2]))
        }
        self._files["/"] = self._files.pop("/index.html")
        self.app = RequestBodyLimitMiddleware(request_response(self._respond), limits.MESSAGE_BYTES)

    async def _respond(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except DeadreckonError as error:
            code = "no_link" if isinstance(error, _NoLink) else error.code
            return _json(_STATUSES.get(error.code, 503), {"error": {"code": code, "message": str(error)}})

    async def _route(self, request: Request) -> Response:
        host, path = request.headers.get("host", ""), request.scope["path"]
        if not self._is_ours(host):
            raise Forbidden(f"the console does not answer to {host!r}. If that name is yours, pass --allow-host NAME.")
        if path.startswith("/api/"):
            self._admit(request.headers, host)
            return _json(200, await self._api.answer(request))
        if request.method != "GET" or path not in self._files:
            raise NotFound("there is no such page. The console is at /")
        return self._files[path]

    def _is_ours(self, host: str) -> bool:
        """Another site can point its own name at this address (DNS rebinding), but it cannot own an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def _admit(self, headers: Headers, host: str) -> None:
        own_origin = headers.get("origin") in (None, f"http://{host}", f"https://{host}")
        if not own_origin or headers.get("sec-fetch-site") not in (None, "same-origin", "none"):
            raise Forbidden("the console answers no request that another site makes.")
        if not hmac.compare_digest(headers.get("authorization", "").encode(), self._credentials):
            raise _NoLink("the token is missing or old. Open the link that `deadreckon console` printed.")


class Link(msgspec.Struct, frozen=True):
    url: str
    token: str

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(urlsplit(self.url).hostname or "").is_loopback


async def serve(
    client: ControlClient, listener: socket.socket, hosts: Iterable[str], on_ready: Callable[[Link], None]
) -> None:
    api, token = ConsoleApi(client), secrets.token_urlsafe(32)
    with client.context.home.console_lock(listener.getsockname()[1]) as in_use:
        in_use.acquire()
        async with api.watching(), web_server.serving(ConsoleSite(api, token, hosts).app, listener) as url:
            # A browser sends a fragment to no server, so the token stays out of logs and Referer headers.
            on_ready(Link(f"{url}/#token={token}", token))
            await outages.end_on_restore(client.context.log)
