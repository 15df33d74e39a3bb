"""A simulated service, with a true record of its effects. The fault strikes its first write."""

import heapq
from collections import Counter
from typing import NamedTuple, Protocol

from deadreckon.testing.lab.worlds import KEY_SECONDS, PERSON_SECONDS, TIMEOUT_SECONDS, Fault, World
from deadreckon.tools.definition import Rejected, Uncertain

NEW_SCHEMA = "400: this service now takes schema 2"
_CALL_SECONDS = 0.2


class TimeSource(Protocol):
    def now(self) -> float: ...
    def suspend(self, seconds: float) -> None: ...


class Write(NamedTuple):
    key: str
    """A service that does not honour keys still stores it, as a marker to search for."""
    rows: tuple[int, ...]
    schema: int = 1


class Effect(NamedTuple):
    at: float
    key: str
    row: int


class LabService:
    def __init__(self, world: World, clock: TimeSource) -> None:
        self.world, self.clock = world, clock
        self.calls = 0
        self.undone: list[Effect] = []
        self._effects: list[Effect] = []
        self._on_its_way: list[tuple[float, Write]] = []
        self._struck, self._refuses_until = False, 0.0

    @property
    def effects(self) -> list[Effect]:
        """All that have ever happened, undone or not."""
        while self._on_its_way and self._on_its_way[0][0] <= self.clock.now():
            at, request = heapq.heappop(self._on_its_way)
            remembered = {e.row for e in self._effects if e.key == request.key and at < e.at + KEY_SECONDS}
            rows = [row for row in request.rows if not (self.world.keys and row in remembered)]
            self._effects += [Effect(at, request.key, row) for row in rows]
        return self._effects

    @property
    def standing(self) -> list[Effect]:
        return list((Counter(self.effects) - Counter(self.undone)).elements())

    @property
    def visible(self) -> list[Effect]:
        lag = self.world.service.lag
        return [] if lag is None else [effect for effect in self.standing if effect.at + lag <= self.clock.now()]

    @property
    def quiet_at(self) -> float:
        """When the last request that is on its way will have landed."""
        return max((at for at, _ in self._on_its_way), default=0.0)

    def answer_at(self, asked_at: float) -> float:
        """When a person tells the truth. They never answer while a request can still land."""
        return max(asked_at + PERSON_SECONDS, self.quiet_at)

    def _land(self, request: Write, after: float = 0.0) -> None:
        heapq.heappush(self._on_its_way, (self.clock.now() + after, request))

    def _admit(self) -> None:
        self.calls += 1
        self.clock.suspend(_CALL_SECONDS)
        if (left := self._refuses_until - self.clock.now()) > 0:
            limited = self.world.fault == Fault.RATE_LIMIT
            raise Rejected("429" if limited else "503", retry_after=left if limited else 0)

    def abandon(self, request: Write, lands_after: float) -> None:
        """A write whose sender is not there for the reply."""
        self.calls += 1
        self._land(request, lands_after)

    def write(self, request: Write) -> None:
        world = self.world
        fault, self._struck = Fault.NONE if self._struck else world.fault, True
        if fault in (Fault.RATE_LIMIT, Fault.OUTAGE):
            self._refuses_until = self.clock.now() + world.span
        self._admit()
        if fault == Fault.UNAVAILABLE:
            raise Rejected("503", retry_after=0)
        if world.fault == Fault.SCHEMA and request.schema != 2:
            raise Rejected(NEW_SCHEMA)
        if fault in (Fault.LATE, Fault.LATE_TAIL):
            self._land(request, world.span)
        elif fault == Fault.HALF_BATCH:
            self._land(request._replace(rows=request.rows[: len(request.rows) // 2]))
        elif fault not in (Fault.TIMEOUT_BEFORE, Fault.ERROR_BEFORE):
            self._land(request)
        if fault == Fault.DELIVERED_TWICE:
            self._land(request)
        if fault in (Fault.TIMEOUT_BEFORE, Fault.TIMEOUT_AFTER, Fault.LATE, Fault.LATE_TAIL):
            self.clock.suspend(TIMEOUT_SECONDS)
            raise Uncertain("timed out")
        if fault in (Fault.ERROR_BEFORE, Fault.ERROR_AFTER, Fault.HALF_BATCH):
            raise Uncertain("500")

    def read(self, key: str) -> Counter[int]:
        """How often each row shows under this key."""
        self._admit()
        return Counter(effect.row for effect in self.visible if effect.key == key)

    def missing(self, key: str) -> tuple[int, ...]:
        """The truth, which only a person gets."""
        done = {effect.row for effect in self.effects if effect.key == key}
        return tuple(row for row in self.world.rows if row not in done)

    def undo_extras(self) -> None:
        if self.world.service.reversible:
            self.calls += 1
            kept = {effect.row: effect for effect in reversed(self.standing)}
            self.undone += (Counter(self.standing) - Counter(kept.values())).elements()
