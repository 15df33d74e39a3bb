"""The last checks of tasks that no pool serves: an open client makes them, and a command leaves a process."""

import logging
import os
from collections.abc import Mapping
from functools import partial

import anyio
from anyio.abc import TaskGroup

from deadreckon.client.hosting import ProgramHost
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import DeadreckonError
from deadreckon.host import background
from deadreckon.projections.decide import last_checks
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.runtime import descendants
from deadreckon.runtime.context import Context
from deadreckon.services.executor import checking
from deadreckon.services.executor.loading import load_tools
from deadreckon.services.executor.mcp_tools import McpTools, servers_in
from deadreckon.services.executor.program import Offer, ToolRunner

logger = logging.getLogger(__name__)

# A command stays for a check that is as near as this.
_BRIEF_SECONDS = 2.0
_POLL_SECONDS = 0.05
# While the task is at work again.
_LATER_SECONDS = 5.0
_MUCH_LATER_SECONDS = 60.0

Offers = Mapping[str, Offer]
"""By the name of a tool, or by "call" and the name of a call."""


def _offer_for(offers: Offers, op: Operation) -> Offer | None:
    return offers.get(f"call {op.name}") or offers.get(op.tool)


async def _tree(context: Context, task_id: str) -> list[Task]:
    """It and the tasks below it, unless a pool makes their checks."""
    async with context.log.open(task_id, must_exist=False) as task:
        if not task.state.exists or task.state.setup.pool is not None:
            return []
        return [task.state, *(await descendants.of(context.log, task.state)).values()]


async def _next_at(context: Context, task_id: str) -> float | None:
    async with context.log.open(task_id) as task:
        return last_checks.next_at(task.state)


async def _with_recorded_tools(context: Context, task: Task, caller: ToolRunner | None) -> float | None:
    setup, mcp = task.setup, McpTools()
    servers = servers_in(setup.config) if task.program.on_demand or not setup.own_loop else {}
    try:
        tools = await context.machine.in_thread(partial(load_tools, setup.tools, setup.directory))
        if any(op.tool not in tools and op.write is None for op, _ in last_checks.owed(task)):
            tools = await context.machine.in_thread(partial(mcp.added_to, tools, servers))
        offers = {name: Offer(tool, caller if setup.program else None) for name, tool in tools.items()}
        async with context.log.open(task.id) as log, background_tasks() as stragglers:
            return await checking.make_due(context, log, partial(_offer_for, offers), stragglers)
        raise AssertionError
    finally:
        with anyio.CancelScope(shield=True):
            await context.machine.in_thread(mcp.close)


async def make_due(context: Context, task_id: str, caller: ToolRunner | None = None) -> float | None:
    """For a tree, with the tools that each task names. When the next is due."""
    times = []
    for task in await _tree(context, task_id):
        at = last_checks.next_at(task)
        if at is not None and at <= context.machine.now() and last_checks.has_room(task):
            try:
                at = await _with_recorded_tools(context, task, caller)
            except DeadreckonError as error:
                logger.warning("%s: its last check for duplicates was not made: %s", task.id, error)
                at = None
        times += [] if at is None else [at]
    return min(times, default=None)


async def see_to(context: Context, task_id: str) -> float | None:
    """For a process that is about to end. It leaves one behind for what is not near, and says when that is due."""
    now = context.machine.now
    end = now() + _BRIEF_SECONDS
    while (at := await make_due(context, task_id)) is not None and now() < at < end:
        await anyio.sleep(at - now())
    if at is not None:
        _leave_behind(context, task_id, at - now() if at > now() else _LATER_SECONDS * 4)
    return at


def _leave_behind(context: Context, task_id: str, seconds: float) -> None:
    environ = {**os.environ, "DEADRECKON_HOME": str(context.home.path)}
    background.detach(context.home, ["last-checks", task_id], environ, background.task_log_name(task_id), after=seconds)


class Checker:
    """Keeps the timers of one client."""

    def __init__(self, context: Context, group: TaskGroup) -> None:
        self._context, self._group = context, group
        self._offers: dict[str, dict[str, Offer]] = {}
        self._wakes: dict[str, anyio.Event] = {}
        self._due: dict[str, float] = {}
        self._awaited: set[str] = set()
        """The tasks for which closing waits. A service that honours the key makes no duplicate."""

    def take(self, task: Task, offer_for: checking.OfferFor) -> None:
        """As a block ends, with the tools that it had."""
        if owed := checking.ours(task, offer_for):
            found = {f"call {op.name}": offer for op, _ in owed if (offer := offer_for(op)) is not None}
            self._offers.setdefault(task.id, {}).update(found)
        if owed or task.family.children:
            self._start(task, None)

    def take_hosted(self, task: Task, programs: ProgramHost) -> None:
        if task.ledger.unchecked or task.family.children:
            self._start(task, programs.tool_runner())

    def _start(self, task: Task, caller: ToolRunner | None) -> None:
        task_id = task.id
        if task.family.children or not all(op.under_one_key for op in task.ledger.unchecked.values()):
            self._awaited.add(task_id)
        self._due[task_id] = 0.0
        if task_id in self._wakes:
            self._wakes[task_id].set()
        else:
            self._wakes[task_id] = anyio.Event()
            self._group.start_soon(self._keep, task_id, caller)

    async def _make_due(self, task_id: str, caller: ToolRunner | None) -> float | None:
        context = self._context
        if caller is not None:
            return await make_due(context, task_id, caller)
        async with context.log.open(task_id) as task:
            offers = self._offers.setdefault(task_id, {})
            times = [await checking.make_due(context, task, partial(_offer_for, offers), self._group)]
            for name in offers.keys() - {f"call {op.name}" for op in task.state.ledger.unchecked.values()}:
                del offers[name]
            times += [await make_due(context, child) for child in list(task.state.family.children)]
        return min(filter(None, times), default=None)

    async def _keep(self, task_id: str, caller: ToolRunner | None) -> None:
        now = self._context.machine.now
        try:
            while True:
                woken = self._wakes[task_id] = anyio.Event()
                if (at := await self._make_due(task_id, caller)) is None and not woken.is_set():
                    return
                self._due[task_id] = at or 0.0
                with anyio.move_on_after(min(at - now(), _MUCH_LATER_SECONDS) if at and at > now() else _LATER_SECONDS):
                    await woken.wait()
        except DeadreckonError as error:
            logger.warning("%s: its last check for duplicates was not made: %s", task_id, error)
        finally:
            del self._wakes[task_id], self._due[task_id]
            self._awaited.discard(task_id)
            self._offers.pop(task_id, None)

    async def hand_over(self, task_id: str) -> None:
        """For a proxy, whose tools are in the settings file."""
        self._offers.pop(task_id, None)
        if task_id in self._wakes:
            self._wakes[task_id].set()
            if (at := await _next_at(self._context, task_id)) is not None:
                _leave_behind(self._context, task_id, max(0.0, at - self._context.machine.now()))

    async def finish(self, seconds: float) -> None:
        """Waits for the checks that are due that soon."""
        now = self._context.machine.now
        end = now() + seconds
        if any(now() + _BRIEF_SECONDS < self._due[task_id] <= end for task_id in self._awaited):
            logger.info("closing waits up to %g s for a last check for duplicates", seconds)
        with anyio.move_on_after(seconds + _BRIEF_SECONDS):
            while any(self._due[task_id] <= end for task_id in self._awaited):
                await anyio.sleep(_POLL_SECONDS)
