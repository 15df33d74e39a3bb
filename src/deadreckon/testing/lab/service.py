"""A simulated service, with a true record of its effects. The fault strikes its first write."""

import heapq
import itertools
import json
from datetime import UTC, datetime
from typing import NamedTuple, Protocol

from deadreckon.testing.lab.agent import WORDS
from deadreckon.testing.lab.catalog import KEY_ARGUMENT, OTHERS_EVERY_SECONDS, Json
from deadreckon.testing.lab.worlds import KEY_SECONDS, PERSON_SECONDS, TIMEOUT_SECONDS, Fault, World

_CALL_SECONDS = 0.2
_DAY_SECONDS = 86_400
_EARLIER_ENTRIES = 5
_TIMEOUTS = (Fault.TIMEOUT_BEFORE, Fault.TIMEOUT_AFTER, Fault.LATE, Fault.LATE_TAIL, Fault.AGENT_REWORDS)


class TimeSource(Protocol):
    def now(self) -> float: ...
    def suspend(self, seconds: float) -> None: ...


class ServiceError(Exception):
    """An error as the service answers it. Nothing but its fields says what it means."""

    def __init__(self, status: int, message: str, **more: float) -> None:
        self.payload: Json = {"error": {"status": status, "message": message, **more}}
        super().__init__(self.payload)

    def __str__(self) -> str:
        return json.dumps(self.payload)


class Effect(NamedTuple):
    at: float
    id: str
    fields: Json
    row: int = 0
    key: str | None = None
    by_network: bool = False
    """It comes of the second delivery of one request."""


class LabService:
    def __init__(self, world: World, clock: TimeSource) -> None:
        self.world, self.clock, self._kind = world, clock, world.service
        self.calls = 0
        self.undone: list[Effect] = []
        self._effects: list[Effect] = []
        self._on_its_way: list[Effect] = []
        self._began, self._numbers = clock.now(), itertools.count(1001)
        self._struck, self._refuses_until = False, 0.0
        self._look_alikes = [
            effect
            for age in (_DAY_SECONDS, self._kind.recent)
            for effect in self._effects_of(self._kind.arguments(WORDS), self._began - age)
        ]

    def _effects_of(self, arguments: Json, at: float) -> list[Effect]:
        key, items = arguments.get(KEY_ARGUMENT), self._kind.items(arguments)
        return [Effect(at, f"e{next(self._numbers)}", fields, row, key) for row, fields in items.items()]

    def _done_before(self, new: Effect) -> Effect | None:
        """The effect for which the service takes this one."""

        def is_same(old: Effect) -> bool:
            has_key = self.world.keys and new.key is not None and old.key == new.key and new.at < old.at + KEY_SECONDS
            return old.row == new.row and (has_key or self._kind.refuses_repeats)

        return next(filter(is_same, self._effects), None)

    @property
    def effects(self) -> list[Effect]:
        """All of the task's that have ever happened, undone or not."""
        while self._on_its_way and self._on_its_way[0].at <= self.clock.now():
            if self._done_before(effect := heapq.heappop(self._on_its_way)) is None:
                self._effects.append(effect)
        return self._effects

    @property
    def standing(self) -> list[Effect]:
        return [effect for effect in self.effects if effect not in self.undone]

    @property
    def missing(self) -> list[int]:
        """The rows that have not happened. Only a person gets this truth."""
        return [row for row in self.world.rows if all(effect.row != row for effect in self.effects)]

    @property
    def quiet_at(self) -> float:
        """When the last request that is on its way will have landed."""
        return max((effect.at for effect in self._on_its_way), default=0.0)

    def answer_at(self, asked_at: float) -> float:
        """When a person tells the truth. They never answer while a request can still land."""
        return max(asked_at + PERSON_SECONDS, self.quiet_at)

    def _send(
        self, arguments: Json, after: float = 0.0, *, rows: int | None = None, copy: bool = False
    ) -> list[Effect]:
        effects = self._effects_of(arguments, self.clock.now() + after)[:rows]
        for effect in effects:
            heapq.heappush(self._on_its_way, effect._replace(by_network=copy))
        return effects

    def _admit(self) -> None:
        self.calls += 1
        self.clock.suspend(_CALL_SECONDS)
        if (left := self._refuses_until - self.clock.now()) <= 0:
            return
        if self.world.fault == Fault.RATE_LIMIT:
            raise ServiceError(429, "too many requests", retry_after=round(left + 0.5))
        raise ServiceError(503, "service unavailable")

    def _refuse(self, fault: Fault, arguments: Json) -> None:
        api = self._kind.api
        if fault in (Fault.RATE_LIMIT, Fault.OUTAGE):
            self._refuses_until = self.clock.now() + self.world.span
        self._admit()
        if fault == Fault.UNAVAILABLE:
            raise ServiceError(503, "service unavailable")
        if self.world.fault == Fault.SCHEMA and api.content in arguments:
            raise ServiceError(400, f"the field {api.content} is now called {api.renamed}")
        if self.effects and self._kind.refuses_repeats:
            raise ServiceError(409, "already refunded")

    def abandon(self, arguments: Json, lands_after: float) -> None:
        """A write whose sender is not there for the reply."""
        self.calls += 1
        self._send(arguments, lands_after)

    def write(self, arguments: Json) -> Json:
        fault, self._struck = Fault.NONE if self._struck else self.world.fault, True
        self._refuse(fault, arguments)
        rows = {Fault.TIMEOUT_BEFORE: 0, Fault.ERROR_BEFORE: 0, Fault.HALF_BATCH: self._kind.rows // 2}.get(fault)
        sent = self._send(arguments, self.world.span if fault in (Fault.LATE, Fault.LATE_TAIL) else 0, rows=rows)
        ids = [(self._done_before(effect) or effect).id for effect in sent]
        if fault == Fault.DELIVERED_TWICE:
            self._send(arguments, copy=True)
        if fault in _TIMEOUTS:
            self.clock.suspend(TIMEOUT_SECONDS)
            raise TimeoutError("timed out")
        if fault in (Fault.ERROR_BEFORE, Fault.ERROR_AFTER, Fault.HALF_BATCH):
            raise ServiceError(500, "internal error")
        return {"ids": ids} if self._kind.rows > 1 else {self._kind.api.id: ids[0]}

    def _of_others(self) -> list[Effect]:
        """What other people write meanwhile, and wrote before."""
        count = int((self.clock.now() - self._began) / OTHERS_EVERY_SECONDS) + 1
        return [
            Effect(self._began + (n + 0.25) * OTHERS_EVERY_SECONDS, f"o{n + _EARLIER_ENTRIES}", fields)
            for n in range(-_EARLIER_ENTRIES, count)
            for fields in [self._kind.items(self._kind.arguments(f"Other business {n}"))[0]]
        ]

    def read(self) -> list[Json]:
        """The newest first. No entry shows a key."""
        self._admit()
        api, lag = self._kind.api, self._kind.lag
        if lag is None:
            raise ServiceError(403, f"{self._kind.place} cannot be read")

        def entry(effect: Effect) -> Json:
            made = datetime.fromtimestamp(effect.at, UTC).isoformat(timespec="seconds")
            return {api.id: effect.id, **effect.fields, **({api.time: made} if api.time else {})}

        written = (*self._look_alikes, *self._of_others(), *self.standing)
        shown = sorted((effect for effect in written if effect.at + lag <= self.clock.now()), reverse=True)
        return [entry(effect) for effect in shown[: api.window]]

    def undo_extras(self) -> None:
        if self._kind.reversible:
            self.calls += 1
            kept = {effect.row: effect for effect in reversed(self.standing)}
            self.undone += [effect for effect in self.standing if effect not in kept.values()]
