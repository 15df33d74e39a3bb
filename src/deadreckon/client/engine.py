"""One connection, and the workers that a program hosts on it."""

import dataclasses
import itertools
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from anyio.abc import TaskGroup

from deadreckon.client.control import ControlClient, connected
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import Settings
from deadreckon.errors import UsageError
from deadreckon.host import processes
from deadreckon.host.home import Home
from deadreckon.log import outages
from deadreckon.log.task_log import Log, TaskLog
from deadreckon.runtime.context import Context

_processes: dict[tuple[int, Path], str] = {}
_tagged: dict[int, str] = {}
_workers = itertools.count(1)


class Engine:
    def __init__(self, client: ControlClient, group: TaskGroup, *, owns_process: bool = False) -> None:
        self.client, self.group, self._owns_process = client, group, owns_process
        self.context, self.settings = client.context, client.context.settings
        self.hosted: set[str] = set()

    def check_can_host(self, instead: str) -> None:
        if self.settings.is_outside_client:
            raise UsageError(f"with only a token, this process cannot be a task's worker. {instead}")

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
            group.start_soon(outages.give_up_on_outage, log, shared.home.path, _patience(self.settings))
            yield context, task


def _patience(settings: Settings) -> float:
    return max(settings.wait, outages.OUTAGE_SECONDS)


@asynccontextmanager
async def started(settings: Settings) -> AsyncIterator[Engine]:
    home, key = Home(settings.home), (os.getpid(), settings.home)
    home.prepare()
    if key not in _processes or home.is_dead(_processes[key]):  # the home may have been deleted since
        _processes[key] = home.enlist(secrets.token_hex(6))[0]
    async with connected(settings, _patience(settings), _processes[key]) as client, background_tasks() as group:
        yield Engine(client, group, owns_process=True)
