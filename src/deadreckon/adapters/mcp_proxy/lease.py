"""The proxy has its task only while it has work, so that several proxies can keep one ledger."""

import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import TaskGroup, TaskStatus

from deadreckon.client.connection import Client
from deadreckon.client.engine import Engine
from deadreckon.client.program.task import Task
from deadreckon.concurrency.waiting import awaited
from deadreckon.errors import DeadreckonError, NeedsDecision, TaskBusy
from deadreckon.projections.state.task import Task as TaskState

_LINGER_SECONDS = 1.0
_POLL_SECONDS = 0.05
_HAND_OVER_SECONDS = 2.0
_log = logging.getLogger(__name__)


def doubts_in(state: TaskState) -> set[str]:
    """The unknown operations for which no person has ordered another attempt."""
    return {op.id for op in state.ledger.active.values() if op.state == "unknown" and not op.retry_allowed}


class _OpenBlock:
    def __init__(self, task: Task) -> None:
        self.task, self.users, self.used_at = task, 0, anyio.current_time()
        self.over, self.left = False, anyio.Event()

    async def _has_work(self) -> bool:
        # An attempt goes on after its request was cancelled, and its result is wanted.
        attempted = any(op.state == "attempted" for op in await self.task.unsettled())
        return attempted or self.users > 0 or anyio.current_time() < self.used_at + _LINGER_SECONDS

    async def last(self) -> None:
        while not self.over and await self._has_work():
            await anyio.sleep(_POLL_SECONDS)
        self.over = True
        while self.users:
            await anyio.sleep(_POLL_SECONDS)


class SharedTask:
    def __init__(self, client: Client, task_id: str, description: str, group: TaskGroup) -> None:
        self.id, self.client = task_id, client
        self._description, self._group = description, group
        self._block: _OpenBlock | None = None
        self._entering = anyio.Lock()

    def now(self) -> float:
        return self.client._engine.value.context.machine.now()

    async def has_work_left(self) -> bool:
        """Whether earlier calls have left something to settle, check or undo."""

        async def look(engine: Engine) -> bool:
            ledger = (await engine.client.task(self.id)).ledger
            is_open = any(op.state != "intended" or op.undoes for op in ledger.active.values())
            return is_open or (bool(ledger.unchecked or ledger.unverified) and self._block is None)

        return await awaited(self.client._engine.run(look))

    async def until_one_is_decided(self, doubts: Collection[str]) -> None:
        """Follows the log with no lease."""

        def is_decided(state: TaskState) -> bool:
            return not doubts_in(state).issuperset(doubts)

        async def follow(engine: Engine) -> None:
            async with engine.following(self.id) as (_, task):
                await task.until(is_decided)

        await awaited(self.client._engine.run(follow))

    async def hand_over_checks(self) -> None:
        """To a process that outlives this one."""
        with anyio.move_on_after(_HAND_OVER_SECONDS, shield=True), suppress(DeadreckonError):
            await awaited(self.client._engine.run(lambda engine: engine.checker.hand_over(self.id)))

    async def _keep(self, *, task_status: TaskStatus[_OpenBlock | BaseException]) -> None:
        block = None
        try:
            async with self.client.task(self.id, description=self._description, on_demand=True) as task:
                task.leave_open()  # a proxy cannot know that the agent is done, and a finished task ignores a stop
                task_status.started(block := _OpenBlock(task))
                try:
                    await block.last()
                except DeadreckonError as error:  # out of the block, it would fail the task
                    _log.warning("%s", error)
                block.over = True
        except (DeadreckonError, NeedsDecision) as error:
            if block is None:
                task_status.started(error)
            else:
                _log.warning("%s", error)
        finally:
            if block is not None:
                block.left.set()

    async def _enter(self) -> _OpenBlock:
        began = anyio.current_time()
        while not isinstance(entered := await self._group.start(self._keep), _OpenBlock):
            if not isinstance(entered, TaskBusy) or anyio.current_time() > began + self.client.settings.wait:
                raise entered
        return entered

    @asynccontextmanager
    async def held(self) -> AsyncIterator[Task]:
        async with self._entering:
            if self._block is None or self._block.over:
                if self._block is not None:
                    await self._block.left.wait()
                self._block = await self._enter()
            block = self._block
            block.users += 1
        try:
            yield block.task
        except DeadreckonError:
            block.over = True  # such as a lost lease: the next call starts afresh
            raise
        finally:
            block.users -= 1
            block.used_at = anyio.current_time()
