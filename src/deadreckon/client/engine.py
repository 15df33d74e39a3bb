"""One connection, and the workers that a program hosts on it."""

import dataclasses
import itertools
import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from deadreckon.client.control import ControlClient, connected, outage_for
from deadreckon.client.workers import Workers, is_at_rest
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import Settings
from deadreckon.errors import DeadreckonError
from deadreckon.host import processes
from deadreckon.host.home import Home
from deadreckon.log import outages
from deadreckon.log.task_log import Log, TaskLog
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context

logger = logging.getLogger(__name__)

_RELEASE_SECONDS = 10.0
_processes: dict[tuple[int, Path], str] = {}
_tagged: dict[int, str] = {}
_workers = itertools.count(1)


class Engine:
    def __init__(self, client: ControlClient, group: TaskGroup, *, owns_process: bool = False) -> None:
        self.client, self.group, self._owns_process = client, group, owns_process
        self.context, self.settings = client.context, client.context.settings
        self._hosted: dict[str, anyio.CancelScope] = {}

    def _tag_children(self) -> None:
        """So that what a dead program left running is ended before an empty lookup is believed."""
        worker, home = self.context.worker, self.context.home
        if os.getpid() not in _tagged:
            _tagged[os.getpid()] = worker
            processes.own_children(worker, home)
        elif _tagged[os.getpid()] != worker:  # children can carry only one home's tag
            home.untracked(worker).touch()

    @asynccontextmanager
    async def following(self, task_id: str, *, as_worker: bool = False) -> AsyncIterator[tuple[Context, TaskLog]]:
        """A view of the log that hears this one task, under a worker's id of its own."""
        shared = self.context
        if as_worker and self._owns_process:
            self._tag_children()
        log = Log(shared.log.stream, shared.bus, shared.machine, shared.log.mask, shared.log.folds)
        context = dataclasses.replace(shared, log=log, worker=f"{shared.worker}_{next(_workers)}")
        async with log.following(task_id), log.open(task_id) as task, background_tasks() as group:
            group.start_soon(outages.give_up_on_outage, log, shared.home.path, outage_for(self.settings))
            yield context, task

    @asynccontextmanager
    async def workers(self, task_id: str) -> AsyncIterator[Workers]:
        async with self.following(task_id, as_worker=True) as (context, task), background_tasks() as group:
            workers = Workers(context, task, group)
            await workers.start()
            yield workers

    async def host(self, task_id: str) -> None:
        """Be the task's worker until it ends or the client closes, unless that is a pool's or a program's job."""
        setup = (await self.client.task(task_id)).setup
        if not (task_id in self._hosted or setup.pool is not None or setup.own_loop or self.settings.is_outside_client):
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
            if is_at_rest(task.state, context.machine.now()):
                if (scope := self._hosted.pop(task_id, None)) is not None:
                    scope.cancel()
                with anyio.move_on_after(_RELEASE_SECONDS):
                    await task.until(is_released)


@asynccontextmanager
async def started(settings: Settings) -> AsyncIterator[Engine]:
    home, key = Home(settings.home), (os.getpid(), settings.home)
    home.prepare()
    if key not in _processes or home.is_dead(_processes[key]):  # the home may have been deleted since
        _processes[key] = home.enlist(secrets.token_hex(6))[0]
    async with connected(settings, outage_for(settings), _processes[key]) as client, background_tasks() as group:
        yield Engine(client, group, owns_process=True)
