"""Agents that speak 2026-07-28: no handshake, and each request says who asks and what it can do."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import anyio
import msgspec
from anyio.abc import TaskGroup
from mcp import types
from mcp.shared import inbound
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import LISTEN_STREAM_METHODS, SUBSCRIPTION_ID_META_KEY
from mcp.types import methods
from mcp.types.version import LATEST_HANDSHAKE_VERSION, MODERN_PROTOCOL_VERSIONS

from deadreckon.adapters.mcp_proxy import ledger_tool
from deadreckon.adapters.mcp_proxy.agent import IDLE_SECONDS, LOG_LEVELS, Agent, Asking
from deadreckon.adapters.mcp_proxy.dialect import (
    ENVELOPE,
    Json,
    Params,
    own_identity,
    without,
    without_meta,
    without_tasks,
)
from deadreckon.adapters.mcp_proxy.exchange import Exchange, Notify
from deadreckon.adapters.mcp_proxy.relay import NewRelay
from deadreckon.adapters.mcp_proxy.watches import ACKNOWLEDGED, LISTEN, URIS, changing_lists
from deadreckon.projections.decide import cases
from deadreckon.schemas import limits
from deadreckon.tools.dynamic import DynamicTool

_MOST_KEPT = 1000
_UNSUBSCRIBE_SECONDS = 5
_UPDATED = "notifications/resources/updated"
_RETIRED_CODES = {-32002: types.INVALID_PARAMS, types.URL_ELICITATION_REQUIRED: types.INTERNAL_ERROR}
_OF_ONE_ROUND = ("inputResponses", "requestState")


def _wants_log(asking: Asking, level: object) -> bool:
    return asking.log_level is not None and level in LOG_LEVELS[LOG_LEVELS.index(asking.log_level) :]


class _Listener:
    """One `subscriptions/listen`. A change that is already waiting to be sent is not queued again."""

    def __init__(self, lists: Sequence[str], uris: Sequence[str]) -> None:
        self.lists, self.uris = lists, list(uris)
        self._waiting: dict[tuple[str, object], Json] = {}
        self._woken = anyio.Event()

    def offer(self, method: str, params: Json) -> None:
        if method in self.lists or (method == _UPDATED and params.get("uri") in self.uris):
            self._waiting[method, params.get("uri")] = params
            self._woken.set()

    async def changes(self) -> list[tuple[str, Json]]:
        await self._woken.wait()
        waiting, self._waiting, self._woken = self._waiting, {}, anyio.Event()
        return [(method, params) for (method, _), params in waiting.items()]


class _StatelessAgent(Agent):
    stateless = True

    def __init__(self, new_relay: NewRelay, hello: Json) -> None:
        self.hello = hello
        self.relay = new_relay(self)
        self.scope, self.connected = anyio.CancelScope(), anyio.Event()
        self.problem: Exception | None = None
        self.users = 0
        self._listeners: list[_Listener] = []

    async def keep(self) -> None:
        try:
            await self.relay.connect()
            self.connected.set()
            with self.scope:
                self.relay.on_ready()
                await anyio.sleep_forever()
        except Exception as error:  # it is raised for the requests that wait, and ends no other agent's
            self.problem = error
        finally:
            self.scope.cancel()
            self.connected.set()
            self.relay.release()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.users, self.scope.deadline = self.users + 1, math.inf
        try:
            yield
        finally:
            self.users -= 1
            if not self.users:
                self.scope.deadline = anyio.current_time() + IDLE_SECONDS

    async def ask(self, method: str, params: Params) -> Json:
        raise MCPError(types.INVALID_REQUEST, "this agent answers only during a call, a prompt or a resource's read")

    async def tell(self, method: str, params: Params, askings: Sequence[Asking]) -> None:
        if method in LISTEN_STREAM_METHODS:
            for listener in self._listeners:
                listener.offer(method, without(params))
            return
        if method == "notifications/message":
            askings = [asking for asking in askings if _wants_log(asking, (params or {}).get("level"))]
        if askings and method != "notifications/elicitation/complete":
            await askings[0].notify(method, params)

    async def listen(self, request: object, wanted: Json, notify: Notify) -> Json:
        """It ends only when it is cancelled."""
        offered = changing_lists(self.relay.greeting["capabilities"])
        lists = {field: method for field, method in offered.items() if wanted.get(field)}
        listener = _Listener(list(lists.values()), list(dict.fromkeys(wanted.get(URIS) or ())))
        stamp = {SUBSCRIPTION_ID_META_KEY: request}
        self._listeners.append(listener)
        try:
            for uri in list(listener.uris):
                try:
                    await self.relay.request("resources/subscribe", {"uri": uri})
                except MCPError:
                    listener.uris.remove(uri)
            honored = dict.fromkeys(lists, True) | ({URIS: listener.uris} if listener.uris else {})
            await notify(ACKNOWLEDGED, {"notifications": honored, "_meta": stamp})
            while True:
                for method, params in await listener.changes():
                    await notify(method, params | {"_meta": without(params.get("_meta")) | stamp})
        finally:
            self._listeners.remove(listener)
            with anyio.move_on_after(_UNSUBSCRIBE_SECONDS, shield=True):
                await self._unsubscribe(listener.uris)

    async def _unsubscribe(self, uris: Sequence[str]) -> None:
        for uri in uris:
            if not self.scope.cancel_called and not any(uri in other.uris for other in self._listeners):
                with suppress(MCPError):
                    await self.relay.request("resources/unsubscribe", {"uri": uri})

    async def tool(self, name: str) -> DynamicTool | None:
        with suppress(MCPError):  # the ledger's tool and a follow-up need no list, and any other call reports it
            if name != ledger_tool.NAME and (entry := (await self.relay.tools()).get(name)) is not None:
                return entry.tool
        return None

    async def work(self, method: str, params: Json, asking: Asking) -> Json:
        with self.in_use():
            if asking.log_level is not None:
                with suppress(MCPError):  # each request's own level is applied here
                    await self.relay.set_log_level({"level": LOG_LEVELS[0]})
            return await self.relay.request(method, params, asking)


def _validate(method: str, params: Json) -> None:
    verdict = inbound.classify_inbound_request({"method": method, "params": params})
    if isinstance(verdict, inbound.InboundLadderRejection):
        raise MCPError(verdict.code, verdict.message, verdict.data)
    checked_as = method if method in methods.SPEC_CLIENT_METHODS else "server/discover"
    try:
        methods.validate_client_request(checked_as, verdict.protocol_version, params)
    except KeyError:
        raise MCPError(types.METHOD_NOT_FOUND, f"{verdict.protocol_version} has no method {method}") from None


class StatelessAgents:
    """With `several`, requests that give the same name and capabilities count as one agent's, and share its links."""

    def __init__(self, new_relay: NewRelay, group: TaskGroup, *, several: bool) -> None:
        self._new_relay, self._group, self._several = new_relay, group, several
        self._agents: dict[bytes, _StatelessAgent] = {}
        self._exchanges: list[Exchange] = []

    def dismiss(self) -> None:
        for agent in self._agents.values():
            agent.scope.cancel()

    def _agent(self, meta: Json) -> _StatelessAgent:
        hello = {
            "protocolVersion": LATEST_HANDSHAKE_VERSION,
            "capabilities": without_tasks(meta[types.CLIENT_CAPABILITIES_META_KEY]),
            "clientInfo": meta.get(types.CLIENT_INFO_META_KEY) or own_identity(),
        }
        identity = msgspec.json.encode(hello, order="sorted") if self._several else b""
        self._agents = {key: agent for key, agent in self._agents.items() if not agent.scope.cancel_called}
        if identity not in self._agents:
            if len(self._agents) >= limits.MCP_SESSIONS:
                longest_idle = min(self._agents.values(), key=lambda agent: agent.scope.deadline)
                if longest_idle.users:
                    message = f"{limits.MCP_SESSIONS} agents have requests open, which is the limit. End one."
                    raise MCPError(types.INTERNAL_ERROR, message)
                longest_idle.scope.cancel()
            self._agents[identity] = _StatelessAgent(self._new_relay, hello)
            self._group.start_soon(self._agents[identity].keep)
        return self._agents[identity]

    async def serve(
        self, request: object, method: str, params: Json, notify: Notify, headers: Mapping[str, str] | None = None
    ) -> Json:
        _validate(method, params)
        agent = self._agent(params["_meta"])
        with agent.in_use():
            await agent.connected.wait()
            if agent.problem is not None:
                raise agent.problem
            greeting = agent.relay.greeting
            if method == "server/discover":
                result = without(greeting, "protocolVersion", "serverInfo")
                result["supportedVersions"] = list(MODERN_PROTOCOL_VERSIONS)
            elif method == LISTEN:
                result = await agent.listen(request, params["notifications"], notify)
            else:
                result = await self._exchange(agent, method, params, notify, headers)
        cacheable = method in methods.CACHEABLE_METHODS and not methods.is_input_required(result)
        defaults = {"resultType": "complete"} | ({"ttlMs": 0, "cacheScope": "private"} if cacheable else {})
        stamp = {types.SERVER_INFO_META_KEY: greeting.get("serverInfo") or own_identity()}
        return defaults | result | {"_meta": without(result.get("_meta")) | stamp}

    async def _exchange(
        self, agent: _StatelessAgent, method: str, params: Json, notify: Notify, headers: Mapping[str, str] | None
    ) -> Json:
        subject: Json = {"method": method, "arguments": params.get("arguments") or {}}
        subject |= without(params, "_meta", "arguments", *_OF_ONE_ROUND)
        tool = await agent.tool(params["name"]) if method == "tools/call" else None
        if tool is not None and headers is not None:
            mismatch = inbound.validate_mcp_param_headers(tool.definition.parameters, subject["arguments"], headers)
            if mismatch is not None:
                raise MCPError(mismatch.code, mismatch.message, mismatch.data)
        contract = cases.for_arguments(tool.contract, subject["arguments"]) if tool else None
        guarded = contract is not None and contract.effect != "none" and not contract.repeatable
        exchange = self._begun(subject, params.get("requestState"), guarded)
        if exchange is None:
            exchange, passed = Exchange(subject), without_meta(without(params, *_OF_ONE_ROUND), *ENVELOPE)
            self._keep(exchange)
            self._group.start_soon(exchange.run, lambda: agent.work(method, passed, exchange))
        try:
            return await exchange.round(params, notify)
        except MCPError as error:
            raise MCPError(_RETIRED_CODES.get(error.code, error.code), error.message, error.data) from error

    def _begun(self, subject: Json, state: str | None, guarded: bool) -> Exchange | None:
        """The exchange that this request goes on with. An action that is asked for again gets its questions again."""
        same = [each for each in self._exchanges if each.subject == subject and not each.scope.cancel_called]
        if state is None:
            return next((each for each in same if guarded and each.waits_for_answers), None)
        if (exchange := next((each for each in same if state in each.shown), None)) is None:
            message = (
                "this requestState is not known for this request: it has expired, or the proxy was restarted. "
                f"The answers were not sent. The first request may have taken effect; {ledger_tool.NAME} tells."
            )
            raise MCPError(types.INVALID_PARAMS, message)
        return exchange

    def _keep(self, exchange: Exchange) -> None:
        self._exchanges = [each for each in self._exchanges if not each.scope.cancel_called]
        if len(self._exchanges) >= _MOST_KEPT:
            spare = next((each for each in self._exchanges if not (each.present or each.waits_for_answers)), None)
            if spare is None:
                raise MCPError(types.INTERNAL_ERROR, f"{_MOST_KEPT} requests are open, which is the limit. End one.")
            spare.scope.cancel()
        self._exchanges.append(exchange)
