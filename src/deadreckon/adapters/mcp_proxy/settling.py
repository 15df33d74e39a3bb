"""Settles what calls have left open, on the ledger's timers, whether or not the agent asks again."""

import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup
from mcp.shared.exceptions import MCPError

from deadreckon.adapters.mcp_proxy.catalog import ServedTool
from deadreckon.adapters.mcp_proxy.lease import SharedTask, doubts_in
from deadreckon.client.program.run import Run
from deadreckon.client.program.task import Task
from deadreckon.concurrency.groups import background_tasks
from deadreckon.concurrency.waiting import awaited
from deadreckon.errors import DeadreckonError, NeedsDecision, NotFound

Entries = Callable[[], Awaitable[Collection[ServedTool]]]

_HOLD_SECONDS = 10.0
_POLL_SECONDS = 0.2
# Sleeps stand still while a laptop's lid is shut.
_LONGEST_SLEEP_SECONDS = 60.0
_log = logging.getLogger(__name__)


async def offer_for_unsettled(task: Task, entries: Collection[ServedTool]) -> None:
    """Lets the task settle, check or undo what earlier calls left."""
    left = await awaited(task._run(lambda run: run.calls.tools_needed()))
    await task.offer(*(entry.tool for entry in entries if entry.tool.name in left))


async def _doubts_of(run: Run) -> set[str]:
    return doubts_in(run.state)


class Settler:
    def __init__(self, shared: SharedTask, group: TaskGroup) -> None:
        self._shared, self._group = shared, group
        self._entries: Entries | None = None
        self._woken: anyio.Event | None = None
        self._doubts: set[str] = set()
        """Those that were left when it last had the task."""

    def wake(self, entries: Entries) -> None:
        self._entries = entries
        if self._woken is None:
            self._woken = anyio.Event()
            self._group.start_soon(self._run)
        self._woken.set()

    async def _settle(self) -> float | None:
        """When to come again."""
        assert self._entries is not None
        doubts, self._doubts = self._doubts, set()
        if not (doubts or await self._shared.has_work_left()):  # one that is decided may be owed a last check
            return None
        entries = await self._entries()
        async with self._shared.held() as task:
            await offer_for_unsettled(task, entries)
            with anyio.move_on_after(_HOLD_SECONDS):
                while (due := await awaited(task._run(lambda run: run.calls.next_due()))) and due <= self._shared.now():
                    await anyio.sleep(_POLL_SECONDS)
                self._doubts = await awaited(task._run(_doubts_of))
                return due
        return self._shared.now() + _POLL_SECONDS * 5

    async def _wait(self, due: float | None, woken: anyio.Event) -> None:
        """For the time, a call, or a person's decision."""

        async def watch() -> None:
            with suppress(DeadreckonError):
                await self._shared.until_one_is_decided(self._doubts)
                woken.set()

        async with background_tasks() as group:
            if self._doubts:
                group.start_soon(watch)
            while not woken.is_set() and (due is None or self._shared.now() < due):
                left = None if due is None else min(due - self._shared.now(), _LONGEST_SLEEP_SECONDS)
                with anyio.move_on_after(left):
                    await woken.wait()

    async def _run(self) -> None:
        due: float | None = None
        while True:
            assert self._woken is not None
            await self._wait(due, self._woken)
            self._woken = anyio.Event()
            try:
                due = await self._settle()
            except NotFound:
                due = None
            except (DeadreckonError, NeedsDecision, MCPError) as error:
                _log.warning("%s is not reconciled yet: %s", self._shared.id, error)
                due = self._shared.now() + _LONGEST_SLEEP_SECONDS
