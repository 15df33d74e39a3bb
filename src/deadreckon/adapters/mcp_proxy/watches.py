"""Hears of a server's changes as of 2026-07-28, where they come only on a `subscriptions/listen` stream."""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup
from mcp.shared.dispatcher import Outbound
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp.types import INVALID_PARAMS

from deadreckon.adapters.mcp_proxy.dialect import Dialect, Json, Params

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
LISTEN = "subscriptions/listen"
URIS = "resourceSubscriptions"

_ACKNOWLEDGE_SECONDS = 5
_PAUSE_SECONDS = 1


def changing_lists(capabilities: Json) -> dict[str, str]:
    """For each list whose changes are announced: its field in a filter, and its notification."""
    areas = [area for area in ("tools", "prompts", "resources") if (capabilities.get(area) or {}).get("listChanged")]
    return {f"{area}ListChanged": f"notifications/{area}/list_changed" for area in areas}


class _Watch:
    def __init__(self, wanted: Json, changes: list[tuple[str, Params]]) -> None:
        self.wanted, self.changes = wanted, changes
        self.honored: Json | None = None
        self.answered, self.scope = anyio.Event(), anyio.CancelScope()


class Watches:
    """The streams of one connection: one for the lists, and one for each resource."""

    def __init__(
        self, peer: Outbound, dialect: Dialect, group: TaskGroup, tell: Callable[[str, Params], Awaitable[None]]
    ) -> None:
        self._peer, self._dialect, self._group, self._tell = peer, dialect, group, tell
        self._by_request: dict[object, _Watch] = {}
        self._by_uri: dict[str, _Watch] = {}

    async def _keep(self, watch: _Watch) -> None:
        params = self._dialect.enveloped({"notifications": watch.wanted}, {})
        with watch.scope, suppress(MCPError):  # a refusal is final
            while True:
                self._by_request[request := f"listen-{secrets.token_hex(8)}"] = watch
                try:
                    with suppress(ConnectionClosedError):
                        options = self._dialect.options(LISTEN) | {"request_id": request}
                        await self._peer.send_raw_request(LISTEN, params, options)
                finally:
                    del self._by_request[request]
                await anyio.sleep(_PAUSE_SECONDS)
        watch.answered.set()

    async def acknowledged(self, params: Json) -> None:
        if (watch := self._by_request.get((params.get("_meta") or {}).get(SUBSCRIPTION_ID_META_KEY))) is None:
            return
        again, watch.honored = watch.honored is not None, params.get("notifications") or {}
        watch.answered.set()
        if again:  # what changed between two streams is not replayed
            for change in watch.changes:
                await self._tell(*change)

    async def _honored(self, watch: _Watch) -> Json:
        with anyio.move_on_after(_ACKNOWLEDGE_SECONDS):
            await watch.answered.wait()
        return watch.honored or {}

    async def watch_lists(self, capabilities: Json) -> None:
        if lists := changing_lists(capabilities):
            watch = _Watch(dict.fromkeys(lists, True), [(method, None) for method in lists.values()])
            self._group.start_soon(self._keep, watch)
            await self._honored(watch)

    async def subscribe(self, uri: str) -> None:
        if (watch := self._by_uri.get(uri)) is None:
            watch = self._by_uri[uri] = _Watch({URIS: [uri]}, [("notifications/resources/updated", {"uri": uri})])
            self._group.start_soon(self._keep, watch)
        if uri not in ((await self._honored(watch)).get(URIS) or ()):
            self.unsubscribe(uri)
            raise MCPError(INVALID_PARAMS, f"the server does not announce changes of {uri}")

    def unsubscribe(self, uri: str) -> None:
        if (watch := self._by_uri.pop(uri, None)) is not None:
            watch.scope.cancel()
