"""Takes the lease of each task that it may serve and that has work."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup, TaskStatus

from deadreckon.projections import dispatch
from deadreckon.projections.task import Task
from deadreckon.runtime import leftovers, rpc
from deadreckon.runtime.context import Context
from deadreckon.runtime.groups import task_group
from deadreckon.runtime.log import TaskLog
from deadreckon.runtime.supervision import for_each_task
from deadreckon.schemas import events as ev
from deadreckon.schemas import subjects
from deadreckon.services.executor.lease import ACTOR, Lease
from deadreckon.services.executor.session import LONGEST_SLEEP_SECONDS, Session

_RELEASE_SECONDS = 2.0


class Executor:
    """Serves a pool with the given tools; or, with no pool, the log's one task with the tools that it names."""

    def __init__(self, context: Context, pool: str | None = None, tools: Sequence[str] = ()) -> None:
        self._context, self._pool = context, pool
        self._pool_tools = tools if pool is not None else None
        self.draining = anyio.Event()
        """Once set, what is in flight is seen to its end and nothing new begins."""

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        context = self._context
        async with context.bus.subscribe(subjects.heartbeat(context.worker)) as pings, task_group() as group:
            group.start_soon(for_each_task, context.log, partial(self._attend, group))
            task_status.started()
            async for ping in pings:
                await rpc.answer(context.bus, ping, b"")

    async def _attend(self, stragglers: TaskGroup, task: TaskLog) -> None:
        context, state = self._context, task.state
        while state.readable and state.setup.pool == self._pool:
            seen = state.seq
            await task.append(ACTOR, self._release)  # one that an error left behind
            if event := await task.append(ACTOR, self._acquire):
                assert isinstance(event.body, ev.LeaseAcquired)
                await self._hold(task, event.body.epoch, stragglers)
                continue
            if state.lease is not None:
                return
            with suppress(OSError):
                await leftovers.reap_dead_workers(context, task, ACTOR)
                await leftovers.tend_jobs(context, task, ACTOR)
            now = context.machine.now()
            action = dispatch.next_action(state, now)
            if isinstance(action, dispatch.Idle):
                if action.until is None:
                    return
                await task.changed(seen, min(action.until - now, LONGEST_SLEEP_SECONDS))

    def _acquire(self, state: Task) -> ev.LeaseAcquired | None:
        if state.lease is not None or state.setup.pool != self._pool:
            return None
        idle = isinstance(dispatch.next_action(state, self._context.machine.now()), dispatch.Idle)
        return None if idle else ev.LeaseAcquired(state.epoch + 1, self._context.worker)

    def _release(self, state: Task) -> ev.LeaseReleased | None:
        if state.lease is None or state.lease.worker != self._context.worker or not state.readable:
            return None
        return ev.LeaseReleased(state.epoch, dispatch.is_dormant(state, self._context.machine.now()))

    async def _hold(self, task: TaskLog, epoch: int, stragglers: TaskGroup) -> None:
        context = self._context
        lease = Lease(context, task, epoch, context.home.host if self._pool else context.worker)
        try:
            await Session(lease, self._pool_tools, stragglers, self.draining).run()
        finally:
            with anyio.move_on_after(_RELEASE_SECONDS, shield=True):
                await task.append(ACTOR, self._release)
