"""What a user's side does over NATS: send commands, read tasks, and query."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import anyio
import msgspec
from msgspec.structs import replace

from deadreckon import errors
from deadreckon.bus import rpc
from deadreckon.bus.ports import NoAnswer
from deadreckon.concurrency.backoff import Backoff
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import Settings
from deadreckon.errors import Unavailable, UsageError
from deadreckon.host.background import SHARED_SERVICES
from deadreckon.log import catalog, outages
from deadreckon.log.task_log import check_id
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import listing, summary
from deadreckon.runtime import descendants, survey
from deadreckon.runtime.connection import connect
from deadreckon.runtime.context import Context
from deadreckon.schemas import envelope, limits, subjects
from deadreckon.schemas.addresses import recordable
from deadreckon.schemas.commands import AnyCommand, Command, Reply
from deadreckon.schemas.events import TaskSubmitted
from deadreckon.schemas.work import ControlRequest, Query, Review, Rows

logger = logging.getLogger(__name__)

T = TypeVar("T")
Notify = Callable[[str], None]
"""Hears remarks that are meant for a person, and are no part of a result."""

# Long enough for the background services to start on a busy machine.
_PATIENCE_SECONDS = 20.0
_FREE_TEXT = ("prompt", "text", "note", "receipt")


class ControlClient:
    def __init__(self, context: Context, notify: Notify = logger.info) -> None:
        self.context, self.notify = context, notify
        self._calls = rpc.RpcClient(context.bus, context.machine, _PATIENCE_SECONDS)
        token = context.settings.token
        self._identity: dict[str, Any] = {"token": token} if token else {"actor": context.settings.actor}

    async def command(self, kind: type[Command], task: str, once_for: str | None = None, **fields: Any) -> Reply:
        """Send until answered. The request id makes that harmless. With `once_for`, that id comes from this text."""
        return await self.send(kind, once_for, task=check_id(task), **fields)

    async def send(self, kind: type[AnyCommand], once_for: str | None = None, **fields: Any) -> Reply:
        context = self.context
        request_id = context.machine.random_bytes(12).hex()
        if once_for is not None:
            request_id = envelope.digest(f"{kind.NAME} {fields.get('topic')} {once_for!a}".encode())[:32]
        mask = context.log.mask
        fields = {name: mask.value(value) if name in _FREE_TEXT else value for name, value in fields.items()}
        command = kind(request_id=request_id, **self._identity, **fields)
        try:
            data = msgspec.json.encode(command)
            setup = msgspec.to_builtins(fields.get("setup") or {}) | fields.get("changes", {})
            if mask.finds_in(setup | {"source": recordable(setup.get("source") or "")}):
                raise UsageError(
                    "the task's setup, which is recorded as it is, holds a secret. Pass it some other way."
                )
        except UnicodeEncodeError as error:
            raise UsageError(f"{error.object[:80]!a} is not valid UTF-8 text") from error
        if len(data) > limits.MESSAGE_BYTES:
            raise UsageError(
                f"a command may hold {limits.MESSAGE_BYTES} bytes. Put long text in a file in the workspace."
            )
        deadline, backoff, maybe_done = anyio.current_time() + _PATIENCE_SECONDS, Backoff(0.005, 0.25, 1.5), False
        while True:
            try:
                answer = await context.bus.request(subjects.command(kind.NAME), data, 10)
            except Unavailable as error:
                maybe_done = maybe_done or isinstance(error, NoAnswer)
                if anyio.current_time() > deadline:
                    see = f"show {command.task}" if isinstance(command, Command) else "schedule list"
                    doubt = f" The command may have been carried out; see: deadreckon {see}" if maybe_done else ""
                    raise Unavailable(
                        f"control does not answer ({error}). Start it: deadreckon serve control.{doubt}"
                    ) from error
                await backoff.sleep()
                continue
            reply = msgspec.json.decode(answer, type=Reply)
            if (error_reply := reply.error) is None:
                return reply
            if error_reply.retry_after is None or anyio.current_time() + error_reply.retry_after > deadline:
                raise errors.from_code(error_reply.code, error_reply.message, error_reply.retry_after)
            await anyio.sleep(error_reply.retry_after)

    async def review(self, task: Task) -> None:
        """Have the reconciler look now, so that a dead worker is not shown as running."""
        if listing.needs_review(task):
            with suppress(Unavailable):
                await self._calls.call("reconciler", subjects.SHARED, Review(task.id), type(None))

    async def task(self, task_id: str) -> Task:
        async with self.context.log.open(task_id) as task:
            await self.review(task.state)
            await task.refresh()
            return task.state

    async def ids(self) -> list[str]:
        return list(await self.context.log.until_answered(self.context.log.stream.tasks))

    async def entries(self) -> list[listing.TaskBrief]:
        """Every task in brief, as `task` would find it."""
        context = self.context
        entries = await catalog.current(context.log, catalog.path_for(context.settings))
        for task_id in [each.id for each in entries.values() if each.live]:
            entries[task_id] = listing.entry(await self.task(task_id), context.machine.now())
        return list(entries.values())

    async def submissions(self, prompt_hash: str) -> AsyncIterator[tuple[str, TaskSubmitted]]:
        """How each task with this prompt began, without folding it."""
        log = self.context.log
        for task_id in await catalog.may_have_prompt(log, catalog.path_for(self.context.settings), prompt_hash):
            for stored in await log.until_answered(lambda: log.stream.read(task_id, 0, 1)):  # noqa: B023
                with suppress(envelope.Unreadable):
                    body = envelope.decode(stored.data).body
                    if isinstance(body, TaskSubmitted) and body.prompt_hash == prompt_hash:
                        yield task_id, body

    async def summary(self, task: Task) -> summary.Summary:
        answer = await self.context.unpack(task.id, task.life.answer, "read") if task.life.answer is not None else None
        below = await descendants.of(self.context.log, task, summary.may_need_person)
        return summary.summarize(task, self.context.machine.now(), answer, below)

    async def ask_control(self, request: ControlRequest, result: type[T]) -> T:
        return await self._calls.call("control", subjects.SHARED, replace(request, **self._identity), result)

    async def sql(self, query: str, task: str | None = None) -> tuple[tuple[str, ...], list[list[Any]]]:
        """Columns and rows. With `task`, every view holds only that task and those below it."""
        rows = await self.query(query, task, parquet=False)
        return rows.columns, msgspec.json.decode(rows.json)

    async def query(self, query: str, task: str | None, *, parquet: bool) -> Rows:
        data = query.encode(errors="replace")
        if len(data) > limits.MESSAGE_BYTES or data.decode() != query:
            raise UsageError(f"a query must be valid UTF-8 of at most {limits.MESSAGE_BYTES} bytes")
        return await self.ask_control(Query(query, task and check_id(task), parquet), Rows)


def outage_for(settings: Settings) -> float:
    """How long a process that hosts workers bears with a server that is away."""
    return max(settings.wait, outages.OUTAGE_SECONDS)


@asynccontextmanager
async def connected(
    settings: Settings, outage: float | None = None, worker: str | None = None, notify: Notify = logger.info
) -> AsyncIterator[ControlClient]:
    """Starts in the background what the home lacks."""
    async with connect(settings, SHARED_SERVICES, worker=worker) as context, background_tasks() as group:
        group.start_soon(outages.give_up_on_outage, context.log, settings.home, outage or outages.OUTAGE_SECONDS)
        await survey.begin(context, group)
        yield ControlClient(context, notify)
