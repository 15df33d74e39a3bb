"""How every task stands. A task is read once, and again only when it has a new event."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from msgspec import Struct

from deadreckon.bus.ports import Stored
from deadreckon.client.control import ControlClient
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import DeadreckonError, NotFound
from deadreckon.log import catalog
from deadreckon.projections.decide import status
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import inbox, listing, timeline
from deadreckon.schemas.values import Payload, Status

_READING_SECONDS = 1.0
_REVIEW_SECONDS = 2.0


class Activity(Struct, frozen=True):
    id: str
    what: str
    detail: str


class TaskRow(Struct, frozen=True):
    id: str
    status: Status
    reason: str
    prompt: str
    turns: int
    created: float
    updated: float
    running: list[Activity]
    parent: str | None
    needs_person: bool = False
    """It has a question, or will not go on by itself. A failed task has ended, and does not count."""


def row(task: Task, now: float) -> TaskRow:
    standing = status.standing(task, now)
    running = [
        Activity(op.id, op.title, f"from {op.parent}" if op.parent else timeline.brief(op.args))
        for op in task.ledger.in_flight
    ]
    running += [Activity(job.id, "job", timeline.brief(Payload(job.command))) for job in task.ledger.running_jobs]
    prompt, times = timeline.brief(task.prompt, 300), (task.created_at, task.updated_at)
    reason, needs_person = listing.reason(task, standing), standing.status == "needs_decision"
    if not needs_person and (need := next((each for each in inbox.items(task, now) if each.kind != "failure"), None)):
        reason, needs_person = "; ".join(filter(None, (reason * (reason not in need.text), need.text))), True
    facts = standing.status, reason, prompt, task.memory.turns, *times
    return TaskRow(task.id, *facts, running, task.family.parent, needs_person)


class TaskList:
    def __init__(self, client: ControlClient) -> None:
        self._client, self._log, self._now = client, client.context.log, client.context.machine.now
        self.unread: set[str] = set()
        self._open: dict[str, Task] = {}
        """Tasks whose standing may change with the time alone."""
        self._settled: dict[str, TaskRow] = {}
        self._prompts: dict[str, str] = {}
        """Whole, for searches."""
        self._changed, self._reading = anyio.Event(), anyio.Lock()

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        self._log.on_event.append(self._hear)
        async with self._log.following(), background_tasks() as group:
            await self._begin()
            group.start_soon(self._review)
            yield

    async def _begin(self) -> None:
        """A task that the catalog shows at rest, with nothing for a person, need not be read."""
        sizes = await self._log.until_answered(self._log.stream.tasks)
        entries = await catalog.still_true(self._log, catalog.path_for(self._client.context.settings), sizes)
        pruned = {each.id for each in entries.values() if each.pruned}
        for each in entries.values():
            if not (each.pruned or each.live or each.until or each.items(self._now())):
                prompt = timeline.brief(Payload(each.prompt), 300)
                facts = each.status, each.reason, prompt, each.turns, each.created, each.updated
                self._settled[each.id] = TaskRow(each.id, *facts, [], each.parent)
                self._prompts[each.id] = each.prompt
        self.unread.update(task_id for task_id in sizes.keys() - pruned if task_id not in self._settled)

    def _hear(self, stored: Stored) -> None:
        self.unread.add(stored.task)
        self._changed.set()
        self._changed = anyio.Event()

    async def _review(self) -> None:
        """So that a dead worker is not shown as running."""
        while True:
            for task in list(self._open.values()):
                with suppress(DeadreckonError):
                    await self._client.review(task)
            await anyio.sleep(_REVIEW_SECONDS)

    async def changed(self, seen: int | None, timeout: float) -> int:
        """The stream's position, once it is no longer the one that was seen, or the timeout is over."""
        with anyio.move_on_after(timeout):
            while self._log.heard == seen:
                await self._changed.wait()
        return self._log.heard

    async def catch_up(self) -> None:
        """For a bounded time. What is left stays in `unread`, and the page asks again."""
        deadline = anyio.current_time() + _READING_SECONDS
        async with self._reading:
            while self.unread and anyio.current_time() < deadline:
                task_id = self.unread.pop()
                try:
                    async with self._log.open(task_id) as live:
                        self._file(live.state)
                except NotFound:
                    pass
                except BaseException:
                    self.unread.add(task_id)
                    raise

    def _file(self, task: Task) -> None:
        self._open.pop(task.id, None)
        self._settled.pop(task.id, None)
        if task.life.pruned is not None:
            self._prompts.pop(task.id, None)
            return
        now, self._prompts[task.id] = self._now(), task.prompt.text
        shown = row(task, now)
        if shown.status in status.FINISHED and not (shown.running or task.ledger.unsettled or inbox.items(task, now)):
            self._settled[task.id] = shown
        else:
            self._open[task.id] = task

    def rows(self, words: str) -> list[TaskRow]:
        found = (task_id for task_id, prompt in self._prompts.items() if listing.has_words(words, task_id, prompt))
        return [self._settled.get(task_id) or row(self._open[task_id], self._now()) for task_id in found]

    def inbox(self, now: float) -> list[tuple[Task, inbox.Item]]:
        """The oldest first, so that a new item moves no form that someone is filling in."""
        items = [(task, item) for task in self._open.values() for item in inbox.items(task, now)]
        own = {(task.id, item.op) for task, item in items}
        # A fork repeats its parent's question, and one answer serves both.
        items = [
            (task, item)
            for task, item in items
            if not (item.op and (task.ledger.operations[item.op].owner, item.op) in own)
        ]
        return sorted(items, key=lambda pair: (listing.asked_at(*pair), pair[0].id))
