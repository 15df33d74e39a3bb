"""One connection, and the workers that a program hosts on it."""

import logging
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup

from deadreckon.client import setups
from deadreckon.client.control import ControlClient, connected, outage_for
from deadreckon.client.hosting import ProgramHost
from deadreckon.client.last_checks import Checker
from deadreckon.client.workers import Workers, as_another_worker, check_can_host, following, has_halted
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import Settings
from deadreckon.errors import DeadreckonError
from deadreckon.host import processes
from deadreckon.host.home import Home
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.services.agent.service import Agent
from deadreckon.services.executor.service import Executor
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.tools.definition import Tool
from deadreckon.tools.programs import Program

logger = logging.getLogger(__name__)

_RELEASE_SECONDS = 10.0
_processes: dict[tuple[int, Path], str] = {}
_tagged: dict[int, str] = {}


class Engine:
    def __init__(
        self,
        client: ControlClient,
        group: TaskGroup,
        programs: ProgramHost | None = None,
        *,
        owns_process: bool = False,
    ) -> None:
        self.programs = programs or ProgramHost()
        self.served: dict[str, str] = {}
        """The pool of each program that this client serves."""
        self.client, self.group, self._owns_process = client, group, owns_process
        self.context, self.settings = client.context, client.context.settings
        self._hosted: dict[str, anyio.CancelScope] = {}
        self.checker = Checker(self.context, group)

    def tag_children(self) -> None:
        """So that what a dead program left running is ended before an empty lookup is believed."""
        worker, home = self.context.worker, self.context.home
        if not self._owns_process:
            return
        if os.getpid() not in _tagged:
            _tagged[os.getpid()] = worker
            processes.own_children(worker, home)
        elif _tagged[os.getpid()] != worker:  # children can carry only one home's tag
            home.untracked(worker).touch()

    @asynccontextmanager
    async def following(self, task_id: str, *, as_worker: bool = False) -> AsyncIterator[tuple[Context, TaskLog]]:
        """A view of the log that hears this one task, under a worker's id of its own."""
        if as_worker:
            self.tag_children()
        async with following(self.context, task_id) as followed:
            yield followed

    @asynccontextmanager
    async def serving(self, tools: Sequence[Tool[..., Any]], pool: str) -> AsyncIterator[None]:
        """Be one of the pool's workers, for these programs and their children alone."""
        check_can_host(self.settings, "Set DEADRECKON_NATS_CREDENTIALS.")
        self.tag_children()
        context = as_another_worker(self.context)
        references = setups.tool_references(context.worker, tools)
        executor = Executor(context, pool, references, run_program=self.programs, only_programs=True)
        served = {each.name: pool for each in tools if isinstance(each, Program)}
        async with context.log.following(), background_tasks() as group:
            for service in (Snapshotter(context), agent := Agent(context), executor):
                await group.start(service.run)
            self.served |= served
            yield
            self.served = {name: each for name, each in self.served.items() if name not in served}
            with anyio.move_on_after(self.settings.drain_seconds):
                await executor.drain()
                await agent.drain()

    @asynccontextmanager
    async def workers(self, task_id: str) -> AsyncIterator[Workers]:
        async with self.following(task_id, as_worker=True) as (context, task), background_tasks() as group:
            workers = Workers(context, task, group, self.programs)
            await workers.start()
            try:
                yield workers
            finally:
                if task.state.setup.pool is None and not task.state.setup.run_by_user:
                    self.checker.take_hosted(task.state, self.programs)

    async def host(self, task_id: str) -> None:
        """Be the task's worker until it ends or the client closes, unless that is a pool's or a program's job."""
        setup = (await self.client.task(task_id)).setup
        is_elsewhere = setup.pool is not None or setup.run_by_user or self.settings.is_outside_client
        if not (task_id in self._hosted or is_elsewhere):
            self._hosted[task_id] = anyio.CancelScope()
            self.group.start_soon(self._host, task_id, self._hosted[task_id])

    async def _host(self, task_id: str, scope: anyio.CancelScope) -> None:
        def forget() -> None:
            if self._hosted.get(task_id) is scope:
                del self._hosted[task_id]

        try:
            with scope:
                async with self.workers(task_id) as workers:
                    await workers.until_finished()
                    forget()  # before they wind down, so that a message which comes now gets new ones
        except DeadreckonError as error:
            forget()
            logger.warning("%s: its worker ended: %s", task_id, error)

    async def let_go(self, task_id: str) -> None:
        """Give back the lease of a task that rests, if this process has it."""

        def is_released(task: Task) -> bool:
            return task.leases.current is None or not task.leases.current.worker.startswith(self.context.worker)

        async with self.following(task_id) as (context, task):
            if has_halted(task.state, context.machine.now()):
                if (scope := self._hosted.pop(task_id, None)) is not None:
                    scope.cancel()
                with anyio.move_on_after(_RELEASE_SECONDS):
                    await task.until(is_released)


@asynccontextmanager
async def started(settings: Settings, programs: ProgramHost | None = None, **options: Any) -> AsyncIterator[Engine]:
    home, key = Home(settings.home), (os.getpid(), settings.home)
    home.prepare()
    if key not in _processes or home.is_dead(_processes[key]):  # the home may have been deleted since
        _processes[key] = home.enlist(secrets.token_hex(6))[0]
    async with (
        connected(settings, outage_for(settings), _processes[key], **options) as client,
        background_tasks() as group,
    ):
        yield Engine(client, group, programs, owns_process=True)
