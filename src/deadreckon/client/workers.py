"""A task's workers in the user's own process, and when there is nothing left to wait for."""

import dataclasses
import itertools
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import TaskGroup

from deadreckon.client.control import ControlClient, Notify, outage_for
from deadreckon.client.hosting import ProgramHost
from deadreckon.concurrency.groups import background_tasks, task_group
from deadreckon.config.settings import Settings
from deadreckon.errors import DeadreckonError, UsageError
from deadreckon.host import background, processes
from deadreckon.host.home import process_of
from deadreckon.log import outages
from deadreckon.log.stream_view import Log
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import reconciliation, status
from deadreckon.projections.decide.status import Standing
from deadreckon.projections.state import memory
from deadreckon.projections.state.family import Child
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas.wording import duration
from deadreckon.services.agent.service import Agent
from deadreckon.services.executor.service import Executor
from deadreckon.services.snapshotter.service import Snapshotter

logger = logging.getLogger(__name__)

_workers = itertools.count(1)

POLL_SECONDS = 0.5
# Even with --wait 0, a worker that is there gets this long to take the task.
HANDOVER_SECONDS = 3.0
_STORE_SECONDS = 10.0
_COUNTDOWN_SECONDS = 10.0
_DRAIN_SECONDS = 10.0
_BY_ITSELF = ("worker", "verdict", "timer", "delivery", "child", "recovery")


def check_can_host(settings: Settings, instead: str = "Hand it over: --pool NAME, or in Python pool=") -> None:
    if settings.is_outside_client:
        raise UsageError(f"with only a token, this process cannot host the task's workers. {instead}")


def has_halted(task: Task, now: float) -> bool:
    """Whether it has ended, or goes on only when a person or its program does something."""
    standing = status.standing(task, now)
    goes_on = standing.status == "running" or standing.waits_for in _BY_ITSELF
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


def as_another_worker(shared: Context) -> Context:
    """With a view of the log, and a worker's id, of its own."""
    log = Log(shared.log.stream, shared.bus, shared.machine, shared.log.mask, shared.log.folds)
    return dataclasses.replace(shared, log=log, worker=f"{process_of(shared.worker)}_{next(_workers)}")


@asynccontextmanager
async def following(shared: Context, task_id: str) -> AsyncIterator[tuple[Context, TaskLog]]:
    """Another worker, which hears this one task."""
    context = as_another_worker(shared)
    async with context.log.following(task_id), context.log.open(task_id) as task, background_tasks() as group:
        group.start_soon(outages.give_up_on_outage, context.log, shared.home.path, outage_for(shared.settings))
        yield context, task


class ChildWorkers:
    """With no pool, whoever works on a parent works on its children too."""

    def __init__(
        self, context: Context, parent: TaskLog, programs: ProgramHost, is_wanted: Callable[[Child], bool] = bool
    ) -> None:
        self._context, self._parent, self._programs, self._is_wanted = context, parent, programs, is_wanted
        self._room = anyio.CapacityLimiter(context.settings.concurrency)
        self._hosted: dict[str, Workers | None] = {}

    async def run(self) -> None:
        state = self._parent.state
        async with background_tasks() as group:
            while True:
                seen = state.chain.seq
                for child in state.family.unfinished.values():
                    is_due = child.news is not None and child.status not in status.FINISHED
                    if is_due and child.id not in self._hosted and self._is_wanted(child):
                        self._hosted[child.id] = None
                        group.start_soon(self._host, child.id)
                pause = POLL_SECONDS if state.family.unfinished else None
                await self._parent.changed(seen, pause, lambda state: bool(state.family.unfinished))

    @property
    def workers(self) -> list["Workers"]:
        return [each for each in self._hosted.values() if each is not None]

    @property
    def have_calls_in_flight(self) -> bool:
        return any(each.task.state.ledger.in_flight or each.children.have_calls_in_flight for each in self.workers)

    async def _host(self, child: str) -> None:
        async def make_room(task: TaskLog) -> None:
            """Once it waits, as it may for a sibling."""
            now = self._context.machine.now
            await task.until(lambda state: state.leases.epoch > 0 and not _is_at_work(state, now()))
            self._room.release_on_behalf_of(child)

        try:
            await self._room.acquire_on_behalf_of(child)
            async with following(self._context, child) as (context, task), background_tasks() as group:
                workers = self._hosted[child] = Workers(context, task, group, self._programs)
                await workers.start()
                group.start_soon(make_room, task)
                await workers.until_finished()
        except DeadreckonError as error:
            logger.warning("%s: its worker ended: %s", child, error)
        finally:
            with suppress(RuntimeError):
                self._room.release_on_behalf_of(child)
        await anyio.sleep(POLL_SECONDS)  # for its parent to hear
        del self._hosted[child]


def _is_at_work(task: Task, now: float) -> bool:
    standing = status.standing(task, now)
    return standing.status == "running" or standing.waits_for in ("worker", "recovery")


class Workers:
    """They keep the task's lease for as long as `group` lasts."""

    def __init__(self, context: Context, task: TaskLog, group: TaskGroup, programs: ProgramHost | None = None) -> None:
        self.context, self.task, self._group, self._programs = context, task, group, programs or ProgramHost()
        self.children = ChildWorkers(context, task, self._programs)
        self.executor: Executor | None = None

    async def start(self) -> None:
        """A pool's task has its workers elsewhere."""
        if self.task.state.setup.pool is None and self.task.state.life.erasure is None:
            check_can_host(self.context.settings)
            self.executor = Executor(self.context, run_program=self._programs)
            for service in (Snapshotter(self.context), Agent(self.context), self.executor):
                await self._group.start(service.run)
            if not self.task.state.setup.run_by_user:
                self._group.start_soon(self.children.run)

    async def until_rest(self, notify: Notify) -> None:
        """Or until the task would keep us for longer than the setting `wait`."""
        state, wait = self.task.state, self.context.settings.wait
        since, waiting_for, counted_at = 0.0, None, float("-inf")
        while True:
            seen, now = state.chain.seq, self.context.machine.now()
            is_up_to_program = state.setup.run_by_user and not state.setup.tools and not status.is_busy(state, now)
            if is_up_to_program or (has_halted(state, now) and not self.children.have_calls_in_flight):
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
            is_over = has_halted(state, now) and status.standing(state, now).status in status.FINISHED
            if is_over and not self.children.workers:
                await self.task.refresh()
                if state.chain.seq == seen and not state.ledger.running_jobs:
                    return
            await self.task.changed(seen, POLL_SECONDS, status.may_have_halted)

    async def drain(self, notify: Notify) -> None:
        """Start nothing more, and give the calls that cannot be repeated a while to end."""
        if self.executor is None:
            return
        self.executor.draining.set()
        async with task_group() as group:
            for child in self.children.workers:
                group.start_soon(child.drain, notify)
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
        name = background.task_log_name(task.id)
        background.detach(client.context.home, ["supervise", task.id], dict(os.environ), name)
