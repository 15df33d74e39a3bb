"""Whether a lease's holder is still there. Only our own clock is read, so clocks need not agree."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

import anyio
from anyio.abc import TaskGroup

from deadreckon.bus.ports import NoAnswer, NoResponders
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import Unavailable
from deadreckon.host.home import host_of
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import subjects

_TICK_SECONDS = 0.2
# A worker whose node died is on another well within this.
_DISCONNECTED_SECONDS = 0.35
# After an outage of NATS itself, workers get this long to come back.
_CALM_SECONDS = 2.0
_LEADER_SECONDS = 2.0
# The rest is for the takeover.
_SHARE_OF_LEASE = 0.9

Verdict = Literal["dead", "silent", "disconnected"]


@dataclass
class _Signs:
    dead: bool = False
    silent: float = 0.0
    disconnected: float | None = None
    verdict: Verdict | None = None
    alarms: set[anyio.CancelScope] = field(default_factory=set)
    wanted_at: float = 0.0
    condemned: dict[str, int] = field(default_factory=dict)
    """The lease of each task that the present verdict was held against."""

    def clear(self) -> None:
        self.silent, self.disconnected = 0.0, None
        self.condemned.clear()


class Liveness:
    def __init__(self, context: Context, group: TaskGroup) -> None:
        self._context, self._group = context, group
        self._limit = context.settings.lease_seconds * _SHARE_OF_LEASE
        self._workers: dict[str, _Signs] = {}
        self._calm_at = anyio.current_time() + _CALM_SECONDS

    def why_gone(self, task: Task) -> str | None:
        """Why the task's lease should end."""
        lease, epoch = task.leases.current, task.leases.epoch
        if lease is None:
            return None
        signs = self._workers.get(lease.worker, _Signs())
        if signs.verdict in ("silent", "disconnected") and signs.condemned.setdefault(task.id, epoch) < epoch:
            signs.clear()  # it has taken the task again, so it lives, whatever became of our pings
            signs.verdict = None
        verdict = signs.verdict
        if verdict == "dead" or self._context.home.is_dead(lease.worker):
            return "its worker's process is dead"
        if verdict == "silent":
            return f"its worker was silent for {self._limit:g} s"
        # If this is wrong it costs a recovery. With an outside attempt open, it could cost a question to a person.
        if verdict == "disconnected" and not any(op.external for op in task.ledger.in_flight):
            return "its worker's connection is gone, and no outside attempt was open"
        return None

    @contextmanager
    def watching(self, worker: str) -> Iterator[None]:
        """The block is cut short when there is news of the worker."""
        if worker not in self._workers:
            self._workers[worker] = _Signs()
            self._group.start_soon(self._watch, worker, self._workers[worker])
        signs = self._workers[worker]
        with anyio.CancelScope() as alarm:
            signs.alarms.add(alarm)
            try:
                yield
            finally:
                signs.alarms.remove(alarm)
                signs.wanted_at = anyio.current_time()

    async def _watch(self, worker: str, signs: _Signs) -> None:
        counted_at = anyio.current_time()
        async with background_tasks() as pings:
            while signs.alarms or anyio.current_time() - signs.wanted_at < _CALM_SECONDS:
                pings.start_soon(self._ping, worker, signs)
                await anyio.sleep(_TICK_SECONDS)
                now = anyio.current_time()
                # A long gap means that we were paused ourselves, and that is not the worker's silence.
                elapsed, counted_at = min(now - counted_at, 2 * _TICK_SECONDS), now
                signs.silent += elapsed
                signs.disconnected = None if signs.disconnected is None else signs.disconnected + elapsed
                if signs.silent > 1.5 * _TICK_SECONDS:
                    signs.dead = signs.dead or self._context.home.is_dead(worker)
                    if not signs.dead and not await self._has_leader():
                        self._start_over()
                if signs.verdict != (verdict := self._verdict(signs)):
                    signs.verdict = verdict
                    for alarm in signs.alarms:
                        alarm.cancel()
            del self._workers[worker]

    def _verdict(self, signs: _Signs) -> Verdict | None:
        if signs.dead or signs.silent >= self._limit:
            return "dead" if signs.dead else "silent"
        gone = (signs.disconnected or 0.0) > _DISCONNECTED_SECONDS
        return "disconnected" if gone and anyio.current_time() >= self._calm_at else None

    async def _has_leader(self) -> bool:
        with anyio.move_on_after(_LEADER_SECONDS), suppress(Unavailable):
            await self._context.log.stream.last(subjects.RESTORE_MARK)
            return True
        return False

    def _start_over(self) -> None:
        """The trouble is ours or the server's, so every worker gets a whole lease time anew."""
        self._calm_at = anyio.current_time() + _CALM_SECONDS
        for signs in self._workers.values():
            signs.clear()

    async def _ping(self, worker: str, signs: _Signs) -> None:
        bus = self._context.bus
        try:
            await bus.request(subjects.heartbeat(worker), b"", self._limit)  # a busy worker's late answer counts
        except NoResponders:
            signs.disconnected = signs.disconnected or 0.0
            with suppress(Unavailable):  # a worker on its host can look at its lock
                if await bus.request(subjects.heartbeat(host_of(worker)), worker.encode(), 1) == b"dead":
                    signs.dead = True
        except NoAnswer:
            pass
        except Unavailable:
            self._start_over()
        else:
            signs.clear()
