"""An agent on a pair of streams. With a handshake it is served here; without one it is passed to `stateless`."""

import secrets
from collections.abc import Sequence
from typing import Any

import anyio
from mcp import types
from mcp.shared.dispatcher import DispatchContext
from mcp.shared.exceptions import MCPError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher, progress_token_from_params
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION

from deadreckon.adapters.mcp_proxy.agent import LOG_LEVELS, Agent, Asking
from deadreckon.adapters.mcp_proxy.dialect import Json, Params, without, without_tasks
from deadreckon.adapters.mcp_proxy.relay import NewRelay, Relay
from deadreckon.adapters.mcp_proxy.stateless import StatelessAgents
from deadreckon.concurrency.groups import background_tasks, task_group

# The dispatchers act on a cancellation themselves, and each link sends its own `initialized`.
_NOT_PASSED_ON = ("notifications/cancelled", "notifications/initialized")


def _older_tool(tool: Json) -> Json:
    return tool if (tool.get("outputSchema") or {}).get("type") == "object" else without(tool, "outputSchema")


def _older_result(method: str, result: Json) -> Json:
    """Without what only 2026-07-28 allows."""
    result = without(result, "resultType", "ttlMs", "cacheScope")
    if method == "tools/list":
        return result | {"tools": list(map(_older_tool, result["tools"]))}
    if method == "tools/call" and not isinstance(result.get("structuredContent"), dict | None):
        return result | {"structuredContent": {"result": result["structuredContent"]}}
    return result


class _Request(Asking):
    """What a server sends meanwhile goes out with it: over HTTP the agent may have no other stream."""

    def __init__(self, session: "_Session", context: DispatchContext[Any], params: Json) -> None:
        self._session, self._context = session, context
        self.capabilities, self.log_level = session.hello["capabilities"], session.log_level
        self.progress_token = progress_token_from_params(params)

    @property
    def present(self) -> bool:
        return self._context.can_send_request

    async def notify(self, method: str, params: Params) -> None:
        await self._context.notify(method, params)

    async def ask(self, questions: Json) -> Json:
        answers: Json = {}

        async def ask(key: str, method: str, params: Json | None) -> None:
            if params and params.get("mode") == "url":
                params = {"elicitationId": secrets.token_hex(8)} | params
            answers[key] = await (self._context.send_raw_request if self.present else self._session.ask)(method, params)

        async with task_group() as group:
            for key, question in questions.items():
                group.start_soon(ask, key, question["method"], question.get("params"))
        return answers


class _Session(Agent):
    stateless = False

    def __init__(self, new_relay: NewRelay, others: StatelessAgents, read: Any, write: Any) -> None:
        self.log_level = LOG_LEVELS[0]
        self._new_relay, self._others = new_relay, others
        self._relay: Relay | None = None
        self._peer: JSONRPCDispatcher[Any] = JSONRPCDispatcher(read, write, inline_methods=frozenset({"initialize"}))
        self._ready = anyio.Event()

    async def run(self) -> None:
        try:
            await self._peer.run(self._requested, self._told)
        finally:
            if self._relay is not None:
                self._relay.release()

    async def _initialize(self, hello: Json) -> Json:
        if self._relay is not None:
            raise MCPError(types.INVALID_REQUEST, "this session is initialized already")
        if not isinstance(capabilities := hello.get("capabilities"), dict):
            raise MCPError(types.INVALID_PARAMS, "initialize needs the client's capabilities")
        self.hello = hello | {"capabilities": without_tasks(capabilities)}
        if hello.get("protocolVersion") not in HANDSHAKE_PROTOCOL_VERSIONS:
            self.hello["protocolVersion"] = LATEST_HANDSHAKE_VERSION
        self._others.dismiss()  # it may have tried discovery first, and tired of waiting
        self._relay = relay = self._new_relay(self)
        try:
            await relay.connect()
        except MCPError:
            relay.release()
            self._relay = None
            raise
        return relay.greeting

    async def _requested(self, context: DispatchContext[Any], method: str, given: Params) -> Json:
        params = without(given)
        if method == "initialize":
            return await self._initialize(params)
        if self._relay is None:
            if isinstance(meta := params.get("_meta"), dict) and types.PROTOCOL_VERSION_META_KEY in meta:
                return await self._others.serve(context.request_id, method, params, context.notify)
            if method == "ping":
                return {}
            message = f"{method} needs initialize first, or {types.PROTOCOL_VERSION_META_KEY} in its _meta"
            raise MCPError(types.INVALID_PARAMS, message)
        if method == "logging/setLevel":
            self.log_level = types.SetLevelRequestParams.model_validate(params).level
            await self._relay.set_log_level(params)
            return {}
        return _older_result(method, await self._relay.request(method, params, _Request(self, context, params)))

    async def _told(self, _: object, method: str, params: Params) -> None:
        if (relay := self._relay) is None:
            return
        if method == "notifications/initialized" and not self._ready.is_set():
            self._ready.set()
            relay.on_ready()
        if method not in _NOT_PASSED_ON:
            for link in relay.links:
                await link.notify(method, params)

    async def ask(self, method: str, params: Params) -> Json:
        await self._ready.wait()
        return await self._peer.send_raw_request(method, params)

    async def tell(self, method: str, params: Params, askings: Sequence[Asking]) -> None:
        if askings:
            await askings[0].notify(method, params)
        else:
            await self._ready.wait()
            await self._peer.notify(method, params)


async def serve(new_relay: NewRelay, read: Any, write: Any) -> None:
    """One agent, until it closes these streams."""
    async with background_tasks() as group:
        await _Session(new_relay, StatelessAgents(new_relay, group, several=False), read, write).run()
