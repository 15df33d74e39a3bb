"""The hosts that simulated commands reach. They keep their own record, and keep to their contracts by true time."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import anyio

from deadreckon.schemas.gateway import Ref

PATIENCE_SECONDS = 4.0
"""How long a connection stays open when no reply comes."""
SLOW_SECONDS = 2.0
NO_COMMIT = "0" * 7
FAULTS = "request lost", "reply lost", "500 before", "500 after", "late commit", "slow", "400", "outage"


class Request(NamedTuple):
    method: str
    host: str
    path: str
    body: str
    key: str | None = None
    refs: tuple[Ref, ...] = ()


class Reply(NamedTuple):
    status: int | None
    text: str = ""
    problem: str | None = None
    sent: bool = True


class Arrival(NamedTuple):
    at: float
    """It may lie ahead: a request on its way counts."""
    request: Request
    is_effect: bool
    """False if the host knew its key, or already was as it asks."""


OnArrival = Callable[[Arrival], None]


async def _no_time() -> None:
    await anyio.lowlevel.checkpoint()


class Hosts:
    def __init__(
        self,
        next_fault: Callable[[], str | None],
        late_seconds: float,
        key_seconds: float,
        take_time: Callable[[], Awaitable[None]] = _no_time,
    ) -> None:
        self._next_fault, self._late_seconds, self._key_seconds = next_fault, late_seconds, key_seconds
        self.take_time = take_time
        self.arrivals: list[Arrival] = []
        self._heads: dict[tuple[str, str], str] = {}

    def head(self, host: str, path: str) -> str:
        return self._heads.get((host, path), NO_COMMIT)

    def find(self, key: str) -> list[str]:
        shown = (each for each in self.arrivals if each.is_effect and each.at <= anyio.current_time())
        return ["a receipt with its key" for each in shown if each.request.key == key]

    def entries(self) -> list[Any]:
        """For a lookup by content: each JSON body that took effect, with an id."""
        shown = (each for each in self.arrivals if each.is_effect and each.at <= anyio.current_time())
        return [{"id": f"e{n}", **json.loads(each.request.body)} for n, each in enumerate(shown, 1)]

    def _is_new(self, request: Request) -> bool:
        effects = [each for each in self.arrivals if each.is_effect and each.request.host == request.host]
        if request.method in ("PUT", "DELETE"):
            return [each.request for each in effects if each.request.path == request.path][-1:] != [request]
        known = (each.request.key for each in effects if anyio.current_time() < each.at + self._key_seconds)
        return request.key is None or request.key not in known

    def take(self, request: Request, on_arrival: OnArrival, late: float = 0.0) -> None:
        self.arrivals.append(Arrival(anyio.current_time() + late, request, self._is_new(request)))
        for ref in request.refs:
            self._heads[request.host, request.path] = ref.new
        on_arrival(self.arrivals[-1])

    async def serve(self, request: Request, on_arrival: OnArrival) -> Reply:
        await self.take_time()
        fault = self._next_fault()
        if fault == "outage":
            return Reply(None, problem="connection refused", sent=False)
        if fault is not None and fault.isdecimal():
            return Reply(int(fault))
        if any(ref.old != self.head(request.host, request.path) for ref in request.refs):
            return Reply(200, problem="the server rejected main")
        if fault not in ("request lost", "500 before"):
            self.take(request, on_arrival, self._late_seconds if fault == "late commit" and not request.refs else 0.0)
        receipt = f"receipt {sum(each.is_effect for each in self.arrivals)}"
        if fault in ("request lost", "reply lost"):
            await anyio.sleep(PATIENCE_SECONDS)
            return Reply(None, problem="connection reset")
        await (anyio.sleep(SLOW_SECONDS) if fault == "slow" else self.take_time())
        return Reply(201, receipt) if fault in (None, "slow") else Reply(500)
