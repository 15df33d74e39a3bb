"""How a server is spoken to: after a handshake, or as of 2026-07-28 with all that it needs in each request."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions, Outbound
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_MODERN_VERSION

Json = dict[str, Any]
Params = Mapping[str, Any] | None

ENVELOPE = (
    types.PROTOCOL_VERSION_META_KEY,
    types.CLIENT_INFO_META_KEY,
    types.CLIENT_CAPABILITIES_META_KEY,
    types.LOG_LEVEL_META_KEY,
)
_TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
_DISCOVER_SECONDS = 5  # less than an agent waits for our own answer


def own_identity() -> Json:
    return {"name": "deadreckon", "version": version("deadreckon")}


def without(fields: Params, *names: str) -> Json:
    return {name: value for name, value in (fields or {}).items() if name not in names}


def without_meta(message: Params, *keys: str) -> Json:
    meta = (message or {}).get("_meta")
    if not isinstance(meta, dict) or meta.keys().isdisjoint(keys):
        return without(message)
    return without(message, "_meta") | ({"_meta": rest} if (rest := without(meta, *keys)) else {})


def without_tasks(capabilities: Json) -> Json:
    """A call that returns before its work is done would be confirmed too early."""
    extensions = capabilities.get("extensions")
    kept = {"extensions": without(extensions, _TASKS_EXTENSION)} if isinstance(extensions, dict) else {}
    return without(capabilities, "tasks") | kept


@dataclass(frozen=True)
class Dialect:
    version: str
    hello: Json
    """The agent's part of a handshake, whether or not there was one."""

    @property
    def stateless(self) -> bool:
        return self.version not in HANDSHAKE_PROTOCOL_VERSIONS

    def options(self, method: str, params: Params = None) -> CallOptions:
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: self.version}
        if self.stateless:
            headers[inbound.MCP_METHOD_HEADER] = method
            if isinstance(name := (params or {}).get(inbound.NAME_BEARING_METHODS.get(method, "")), str):
                headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
        return {"headers": headers}

    def enveloped(self, params: Params, capabilities: Json, log_level: str | None = None) -> Params:
        if not self.stateless:
            return params
        values = (self.version, self.hello.get("clientInfo"), capabilities, log_level)
        envelope = {key: value for key, value in zip(ENVELOPE, values, strict=True) if value is not None}
        return without(params) | {"_meta": without((params or {}).get("_meta"), *ENVELOPE) | envelope}


class WrongOpening(Exception):
    """A new connection that begins the other way may work.

    Some older servers die or hang at discovery, and on stdio a newer one may hold us to the kind of our first request.
    """


async def _shake_hands(peer: Outbound, hello: Json, seconds: float) -> tuple[Dialect, Json]:
    greeting = await peer.send_raw_request("initialize", hello, {"timeout": seconds, "cancel_on_abandon": False})
    if (agreed := greeting.get("protocolVersion")) not in HANDSHAKE_PROTOCOL_VERSIONS:
        raise ValueError(f"its protocol version {agreed!r} is not supported")
    dialect = Dialect(agreed, hello)
    await peer.notify("notifications/initialized", None, dialect.options("notifications/initialized"))
    return dialect, greeting


async def _discover(peer: Outbound, hello: Json, seconds: float) -> tuple[Dialect, Json]:
    dialect = Dialect(LATEST_MODERN_VERSION, hello)
    options = dialect.options("server/discover") | {"timeout": seconds, "cancel_on_abandon": False}
    found = await peer.send_raw_request("server/discover", dialect.enveloped(None, hello["capabilities"]), options)
    if not isinstance(versions := found.get("supportedVersions"), list) or dialect.version not in versions:
        raise MCPError(types.UNSUPPORTED_PROTOCOL_VERSION, f"its protocol versions {versions!r} are not supported")
    return dialect, {
        "protocolVersion": hello["protocolVersion"],
        "capabilities": found.get("capabilities") or {},
        "serverInfo": (found.get("_meta") or {}).get(types.SERVER_INFO_META_KEY) or own_identity(),
        **({"instructions": found["instructions"]} if found.get("instructions") else {}),
    }


async def negotiate(peer: Outbound, hello: Json, seconds: float, *, discover_first: bool) -> tuple[Dialect, Json]:
    """Also gives what the server says of itself, in the form of an answer to `initialize`."""
    ignored = False
    if discover_first:
        try:
            return await _discover(peer, hello, min(seconds, _DISCOVER_SECONDS))
        except MCPError as error:
            ignored = isinstance(error, ConnectionClosedError | RequestTimeoutError)
    try:
        return await _shake_hands(peer, hello, seconds)
    except (ConnectionClosedError, RequestTimeoutError) as error:
        if ignored:
            raise WrongOpening from error
        raise
    except MCPError as refusal:
        if not discover_first:
            raise WrongOpening from refusal
        try:  # a server that was slow to start has taken the first discovery after all
            return await _discover(peer, hello, seconds)
        except MCPError:
            raise refusal from None
