"""Keeps every unfinished task's ledger moving. Reconcilers divide the tasks among them."""

from contextlib import nullcontext
from functools import partial

import anyio
from anyio.abc import TaskStatus

from deadreckon.bus.ports import Message
from deadreckon.bus.roster import BEAT_SECONDS, Roster
from deadreckon.bus.rpc import RpcService
from deadreckon.bus.service import Metric
from deadreckon.concurrency.groups import task_group
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import advance, reconciliation
from deadreckon.projections.decide.reconciliation import is_plain
from deadreckon.projections.decide.wants import NOTHING
from deadreckon.projections.state import forking
from deadreckon.projections.state.task import Lease, Task
from deadreckon.projections.views import inbox
from deadreckon.runtime import process_cleanup
from deadreckon.runtime.context import Context
from deadreckon.runtime.supervision import Supervisor
from deadreckon.schemas import events as ev
from deadreckon.schemas import subjects
from deadreckon.schemas.work import Presence, Review
from deadreckon.services.reconciler.liveness import Liveness

ACTOR = "reconciler"
_POLL_SECONDS = 0.25
_OWNER_POLL_SECONDS = 2.0
# For a longer wait the task leaves memory.
_LONGEST_SLEEP_SECONDS = 60.0


def _is_news(lease: Lease | None, was_plain: bool, state: Task) -> bool:
    """While one lease holder goes from claim to result, there is nothing for us to decide."""
    return not (was_plain and lease is not None and state.leases.current is lease and is_plain(state))


class Reconciler(RpcService):
    _liveness: Liveness

    def __init__(self, context: Context) -> None:
        self._context = context
        self._roster = Roster(context.bus, partial(Presence, context.worker, "reconciler"))
        self._supervisor = Supervisor(context.log, self._attend, is_ours=self._roster.is_ours, clears=context.home)
        self._server = context.server("reconciler", [subjects.SHARED], Review, self._review)
        self._expired = 0

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        async with task_group() as group, self._roster.attending():
            self._liveness = Liveness(self._context, group)
            self._roster.on_change = lambda other: self._supervisor.rescan() if other.service == "reconciler" else None
            await group.start(self._server.serve)
            task_status.started()
            await self._supervisor.run()

    async def measure(self) -> list[Metric]:
        return [Metric("leases_expired", "counter", "Leases that this reconciler ended", self._expired)]

    async def _review(self, request: Review, _: Message) -> None:
        async with self._context.log.open(request.task) as task:
            await self._check_processes(task)
            await self._settle(task, fresh=True)

    async def _attend(self, task: TaskLog) -> float | None:
        context, state, poll_at = self._context, task.state, 0.0
        # If two think that it is theirs, the guard on the append still lets only one of them act.
        while state.readable and self._roster.is_ours(state.id):
            seen = state.chain.seq
            if state.leases.current is None or anyio.current_time() >= poll_at:
                poll_at = anyio.current_time() + _POLL_SECONDS
                await self._check_processes(task)
            await self._settle(task)
            now = context.machine.now()
            if state.readable and reconciliation.decide(state, now) is not None:
                continue  # a timer ran out just now
            wait = self._next_look(state, now)
            if state.chain.seq == seen and (wait is None or wait > _LONGEST_SLEEP_SECONDS):
                return None if wait is None else now + wait
            lease = state.leases.current
            if lease is not None and self._liveness.why_gone(state) and state.readable:
                poll_at = 0.0
                continue
            with self._liveness.watching(lease.worker) if lease else nullcontext():
                await task.changed(seen, max(0.001, wait or 0.0), partial(_is_news, lease, is_plain(state)))
        return None

    def _next_look(self, state: Task, now: float) -> float | None:
        """In how many seconds something may be due with no event to say so."""
        waits = [_LONGEST_SLEEP_SECONDS] if state.leases.current is not None else []
        ready = advance.pending_work(state, now) if state.setup.pool and state.leases.current is None else NOTHING
        for timer in (reconciliation.next_timer(state, now), ready.wake_at):
            waits += [] if timer is None else [timer - now]
        if ready.has_work and state.leases.stall is None:
            waits.append(2 * BEAT_SECONDS)
        if forking.open_doubts(state):
            waits.append(_OWNER_POLL_SECONDS)
        if process_cleanup.has_any(self._context, state):
            waits.append(_POLL_SECONDS if state.leases.current else 1.0)
        return min(waits, default=None)

    async def _check_processes(self, task: TaskLog) -> None:
        if task.state.readable:
            self._expired += await task.append(ACTOR, self._expiry) is not None
            await process_cleanup.reap_dead_workers(self._context, task, ACTOR)
            await process_cleanup.tend_jobs(self._context, task, ACTOR)
            await task.append(ACTOR, self._unserved)

    def _expiry(self, state: Task) -> ev.LeaseExpired | None:
        reason = self._liveness.why_gone(state)
        return ev.LeaseExpired(state.leases.epoch, reason) if reason else None

    def _unserved(self, state: Task) -> ev.TaskStalled | None:
        pool, roster = state.setup.pool, self._roster
        if pool is None or state.leases.stall is not None or not roster.is_complete:
            return None
        if any(each.takes(state.program_needed) for each in roster.members("executor", pool)):
            return None
        lack = f"serves the program {state.program_needed}" if state.program_needed else "is running"
        stall = ev.TaskStalled("worker", f"no worker of pool {pool} {lack}. Start one: {inbox.serve_command(state)}")
        return stall if advance.needs_worker(state, self._context.machine.now()) else None

    async def _settle(self, task: TaskLog, *, fresh: bool = False) -> None:
        for op in forking.open_doubts(task.state):
            async with self._context.log.open(op.owner or "", must_exist=False, fresh=fresh) as owner:
                await task.append(ACTOR, lambda s: forking.verdict_of_owner(op, owner.state) if s.readable else None)  # noqa: B023
        while await task.append(ACTOR, lambda state: reconciliation.decide(state, self._context.machine.now())):
            pass
