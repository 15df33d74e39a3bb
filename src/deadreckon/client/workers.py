"""A task's workers in the user's own process, and when there is nothing left to wait for."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup

from deadreckon.client.control import ControlClient, Notify
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import Settings
from deadreckon.errors import UsageError
from deadreckon.host import background, processes
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import reconciliation, status
from deadreckon.projections.decide.status import Standing
from deadreckon.projections.state import memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas.wording import duration
from deadreckon.services.agent.service import Agent
from deadreckon.services.executor.service import Executor
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.storage import disk_names

POLL_SECONDS = 0.5
# Even with --wait 0, a worker that is there gets this long to take the task.
HANDOVER_SECONDS = 3.0
_STORE_SECONDS = 10.0
_COUNTDOWN_SECONDS = 10.0
_DRAIN_SECONDS = 10.0


def check_can_host(settings: Settings, instead: str = "Hand it over: --pool NAME, or in Python pool=") -> None:
    if settings.is_outside_client:
        raise UsageError(f"with only a token, this process cannot host the task's workers. {instead}")


def is_at_rest(task: Task, now: float) -> bool:
    """Whether it has ended, or goes on only when a person or its program does something."""
    standing = status.standing(task, now)
    goes_on = standing.status == "running" or standing.waits_for in ("worker", "verdict", "timer", "recovery")
    return (not goes_on or task.life.stage == "paused") and not status.is_busy(task, now)


def _awaited(task: Task, standing: Standing, now: float) -> str | None:
    """What the task waits for, if it is not plain work."""
    if task.leases.stall is not None:
        return "store" if task.leases.stall.phase == "store" else "worker"
    if status.is_busy(task, now) and (task.leases.current is None or reconciliation.decide(task, now) is not None):
        return "worker"
    return standing.waits_for


def _outside_calls(task: Task) -> list[Operation]:
    return [op for op in task.ledger.in_flight if op.external and not op.attempts[-1].contract.repeatable]


class Workers:
    """They keep the task's lease for as long as `group` lasts."""

    def __init__(self, context: Context, task: TaskLog, group: TaskGroup) -> None:
        self.context, self.task, self._group = context, task, group
        self.executor: Executor | None = None

    async def start(self) -> None:
        """A pool's task has its workers elsewhere."""
        if self.task.state.setup.pool is None:
            check_can_host(self.context.settings)
            self.executor = Executor(self.context)
            for service in (Snapshotter(self.context), Agent(self.context), self.executor):
                await self._group.start(service.run)

    async def until_rest(self, notify: Notify) -> None:
        """Or until the task would keep us for longer than the setting `wait`."""
        state, wait = self.task.state, self.context.settings.wait
        since, waiting_for, counted_at = 0.0, None, float("-inf")
        while True:
            seen, now = state.chain.seq, self.context.machine.now()
            is_up_to_program = state.setup.own_loop and not state.setup.tools and not status.is_busy(state, now)
            if is_up_to_program or is_at_rest(state, now):
                return
            standing = status.standing(state, now)
            if (cause := _awaited(state, standing, now)) != waiting_for:
                since, waiting_for = now, cause
            limit = min(wait, _STORE_SECONDS) if cause == "store" else max(wait, HANDOVER_SECONDS)
            if cause == "verdict" and (standing.until or now) > now + wait:
                return
            if cause in ("store", "worker") and now - since > limit:
                return
            overdue = cause == "worker" and now - since > 1
            if (overdue or (standing.until or 0) > now + 1) and now - counted_at >= _COUNTDOWN_SECONDS:
                counted_at = now
                left = duration((standing.until or since + limit) - now)
                notify(f"waiting up to {left}: {standing.reason or 'a service has not answered'}")
            await self.task.changed(seen, POLL_SECONDS, status.may_have_halted)

    async def until_finished(self) -> None:
        """However long a person takes, and until its jobs have ended too."""
        state = self.task.state
        while True:
            seen, now = state.chain.seq, self.context.machine.now()
            if is_at_rest(state, now) and status.standing(state, now).status in status.FINISHED:
                await self.task.refresh()
                if state.chain.seq == seen and not state.ledger.running_jobs:
                    return
            await self.task.changed(seen, POLL_SECONDS, status.may_have_halted)

    async def drain(self, notify: Notify) -> None:
        """Start nothing more, and give the calls that cannot be repeated a while to end."""
        if self.executor is None:
            return
        self.executor.draining.set()
        if calls := _outside_calls(self.task.state):
            notify(f"Waiting up to {_DRAIN_SECONDS:g} s for {memory.named(calls)}.")
            with anyio.move_on_after(_DRAIN_SECONDS):
                await self.task.until(lambda state: not _outside_calls(state))


@asynccontextmanager
async def of_this_process(client: ControlClient, task_id: str) -> AsyncIterator[Workers]:
    """For a process that exists for this one task. A program, which may have many, uses `Engine.workers`."""
    context = client.context
    async with context.log.following(task_id), context.log.open(task_id) as task, background_tasks() as group:
        if task.state.setup.pool is None:
            processes.own_children(context.worker, context.home)
        yield Workers(context, task, group)


def detach(client: ControlClient, task: Task) -> None:
    """Leave a process behind that hosts the workers."""
    if task.setup.pool is None:
        name = f"task-{disk_names.name_of(task.id)}"
        background.detach(client.context.home, ["supervise", task.id], dict(os.environ), name)
