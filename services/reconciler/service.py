"""Keeps every unfinished task's ledger moving."""

import anyio
from anyio.abc import TaskStatus

from deadreckon.projections import reconciliation
from deadreckon.projections.task import Task
from deadreckon.runtime import leftovers, rpc
from deadreckon.runtime.context import Context
from deadreckon.runtime.groups import task_group
from deadreckon.runtime.log import TaskLog
from deadreckon.runtime.supervision import for_each_task
from deadreckon.schemas import events as ev
from deadreckon.schemas import subjects
from deadreckon.schemas.work import Review
from deadreckon.services.reconciler.liveness import Liveness

ACTOR = "reconciler"
_POLL_SECONDS = 0.25
# Sleeps stand still while a laptop's lid is shut; the time of day does not.
_LONGEST_SLEEP_SECONDS = 60.0


class Reconciler:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._liveness = Liveness(context)

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        context = self._context
        async with task_group() as group:
            server = rpc.Server(context.bus, context.worker, Review, self._review)
            await group.start(server.serve, "reconciler", [subjects.SHARED])
            task_status.started()
            await for_each_task(context.log, self._attend)

    async def _review(self, request: Review) -> None:
        async with self._context.log.open(request.task) as task:
            await self._check_processes(task)
            await self._settle(task)

    async def _attend(self, task: TaskLog) -> None:
        state, poll_at = task.state, 0.0
        async with task_group() as group:
            while state.readable:
                seen, held = state.seq, state.lease is not None
                if not held or anyio.current_time() >= poll_at:
                    poll_at = anyio.current_time() + min(_POLL_SECONDS, self._liveness.interval)
                    await self._check_processes(task)
                    if state.lease is not None:
                        group.start_soon(self._liveness.watch, state.lease.worker)
                await self._settle(task)
                now = self._context.machine.now()
                waits = []
                if (timer := reconciliation.next_timer(state, now)) is not None:
                    waits.append(min(timer - now, _LONGEST_SLEEP_SECONDS))
                if state.lease is not None:
                    waits.append(poll_at - anyio.current_time())
                elif leftovers.has_any(self._context, state):
                    waits.append(self._liveness.interval)
                if state.readable and reconciliation.decide(state, now) is not None:
                    continue  # a timer ran out just now
                if not waits and state.seq == seen:
                    return
                await task.changed(seen, max(0.001, min(waits, default=0.0)))

    async def _check_processes(self, task: TaskLog) -> None:
        if task.state.readable:
            await task.append(ACTOR, self._expiry)
            await leftovers.reap_dead_workers(self._context, task, ACTOR)
            await leftovers.tend_jobs(self._context, task, ACTOR)

    def _expiry(self, state: Task) -> ev.LeaseExpired | None:
        reason = self._liveness.why_gone(state.lease.worker) if state.lease else None
        return ev.LeaseExpired(state.epoch, reason) if reason else None

    async def _settle(self, task: TaskLog) -> None:
        while await task.append(ACTOR, lambda state: reconciliation.decide(state, self._context.machine.now())):
            pass
