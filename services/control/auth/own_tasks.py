"""What a token with only the role `submit` may read. It has no way to the stream: control answers in its place.

NATS permissions are fixed at login and a task's subjects do not name its owner, so they cannot do this.
"""

import base64
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import anyio
import msgspec
from anyio.abc import TaskStatus
from msgspec import Meta, Struct

from deadreckon.bus import rpc
from deadreckon.bus.ports import Message, Stored
from deadreckon.concurrency.groups import task_group
from deadreckon.concurrency.waiting import Latch
from deadreckon.errors import DeadreckonError
from deadreckon.log import jetstream
from deadreckon.runtime.context import Context
from deadreckon.schemas import envelope, subjects
from deadreckon.schemas.events import TaskSubmitted
from deadreckon.schemas.subjects import EVERY
from deadreckon.schemas.work import Token
from deadreckon.services.control.auth.admission import sees_all
from deadreckon.services.control.auth.tokens import Tokens

_TOKENS_SECONDS = 1.0
_ANSWER_SECONDS = 60.0
_TASKS_A_PAGE = 250
_NAMES_A_REPLY = 5000
_MESSAGES_A_PAGE = 4096


class _Request(Struct, forbid_unknown_fields=True):
    """The part of JetStream's API that a client needs."""

    seq: Annotated[int, Meta(ge=0, le=2**62)] = 0
    next_by_subj: str = ""
    last_by_subj: str = ""
    batch: Annotated[int, Meta(ge=0)] = 0
    max_bytes: int = 0
    subjects_filter: str = ""
    offset: Annotated[int, Meta(ge=0)] = 0


def _named(subject: str) -> str | None:
    """The task, or None for all of them."""
    task = subject.removeprefix(subjects.events(""))
    return None if task in ("", EVERY, ">") else task


def _headers(stored: Stored) -> dict[str, str]:
    headers = {"Nats-Subject": subjects.events(stored.task), "Nats-Sequence": str(stored.seq)}
    return headers if stored.previous is None else headers | {"Nats-Last-Sequence": str(stored.previous)}


class OwnTasks:
    def __init__(self, context: Context, tokens: Tokens, is_ours: Callable[[str], bool]) -> None:
        """`is_ours` picks the one control that repeats a task's feeds, which keeps them in order."""
        self._context, self._tokens, self._is_ours = context, tokens, is_ours
        self._owners: dict[str, str] = {}
        self._owners_since = context.bus.reconnections
        self._listeners: dict[str, list[str]] = {}
        self._tokens_changed: Latch | None = None
        self._listed_at = float("-inf")

    async def serve(self, *, task_status: TaskStatus[None]) -> None:
        async with self._context.bus.subscribe(subjects.own_read(">"), "control") as reads, task_group() as group:
            group.start_soon(self._repeat_all)
            task_status.started()
            async for message in reads:
                group.start_soon(self._answer, message)

    async def _repeat_all(self) -> None:
        """Most homes never have such a token, and are spared a second copy of every event."""
        bus = self._context.bus
        while not self._confined_tokens():
            self._tokens_changed = Latch()
            await self._tokens_changed.wait(_TOKENS_SECONDS)
        async with (
            bus.subscribe(subjects.live(EVERY)) as live,
            bus.subscribe(subjects.notice(EVERY, EVERY)) as notices,
            self._context.log.stream.deliveries(None) as events,
            task_group() as group,
        ):
            group.start_soon(self._repeat_feed, live)
            group.start_soon(self._repeat_feed, notices)
            group.start_soon(self._repeat_events, events)

    def forget_tokens(self) -> None:
        self._listed_at = float("-inf")
        if self._tokens_changed is not None:
            self._tokens_changed.open()

    def _confined_tokens(self) -> dict[str, list[str]]:
        if anyio.current_time() - self._listed_at > _TOKENS_SECONDS:
            self._listed_at, self._listeners = anyio.current_time(), {}
            with suppress(OSError):
                for token in self._tokens.valid(self._context.machine.now()):
                    if not sees_all(token.roles):
                        self._listeners.setdefault(token.actor, []).append(token.id)
        return self._listeners

    async def _owner(self, task: str) -> str | None:
        log = self._context.log
        if self._owners_since != log.bus.reconnections:  # on a new stream, an id may be another's
            self._owners, self._owners_since = {}, log.bus.reconnections
        if task not in self._owners and subjects.is_name(task):
            first = await log.until_answered(partial(log.stream.read, task, 0, 1))
            with suppress(envelope.Unreadable):
                if first and isinstance((event := envelope.decode(first[0].data)).body, TaskSubmitted):
                    return self._owners.setdefault(task, event.envelope.actor)
            async with log.open(task, must_exist=False) as folded:  # a replica lags, or the log lost its beginning
                return self._owners.setdefault(task, folded.state.owner) if folded.state.exists else None
        return self._owners.get(task)

    async def _repeat(self, task: str, subject: str, data: bytes, headers: dict[str, str]) -> None:
        if (listeners := self._confined_tokens()) and self._is_ours(task):
            with suppress(DeadreckonError):
                for login in listeners.get(await self._owner(task) or "", ()):
                    own = subjects.under(subjects.own_feeds(login), subject)
                    await self._context.bus.publish(own, data, headers)

    async def _repeat_feed(self, messages: AsyncIterator[Message]) -> None:
        async for message in messages:
            await self._repeat(subjects.last_token(message.subject), message.subject, message.data, {})

    async def _repeat_events(self, events: AsyncIterator[Stored]) -> None:
        async for stored in events:
            await self._repeat(stored.task, subjects.committed(stored.task), stored.data, _headers(stored))

    async def _answer(self, message: Message) -> None:
        endpoint = message.subject.removeprefix(subjects.own_read(""))
        reply = partial(rpc.answer, self._context.bus, message)
        try:
            # The server writes this header itself, over any that the client sent.
            login = msgspec.json.decode(message.headers[subjects.CROSSED_HEADER])["user"]
            token = self._tokens.by_id(login, self._context.machine.now())
            request = msgspec.json.decode(message.data or b"{}", type=_Request)
            with anyio.move_on_after(_ANSWER_SECONDS):
                if endpoint == "DIRECT.GET":
                    await self._send_page(token, request, reply)
                else:
                    ask = self._info if endpoint == "STREAM.INFO" else self._message
                    await reply(msgspec.json.encode(await ask(token, request)))
        except Exception as error:
            # Any other error's words may be about another's task.
            invalid = isinstance(error, msgspec.DecodeError | RecursionError | UnicodeError)
            why = str(error) if invalid else f"control cannot read this for the token ({rpc.problem(error).code})"
            problem = {"code": 503, "err_code": jetstream.UNAVAILABLE, "description": why[:200]}
            await reply(msgspec.json.encode({"error": problem}), {"Status": "500"})

    async def _sizes(self, token: Token, only: str | None) -> dict[str, int]:
        log = self._context.log
        if only is not None and await self._owner(only) != token.actor:
            return {}
        sizes = await log.until_answered(partial(log.stream.tasks, only))
        return {task: size for task, size in sorted(sizes.items()) if await self._owner(task) == token.actor}

    async def _info(self, token: Token, request: _Request) -> dict[str, Any]:
        log = self._context.log
        if not request.subjects_filter:  # a client that has just connected
            self.forget_tokens()
            config = jetstream.CONFIG | {"num_replicas": (await log.until_answered(log.stream.replicas))[1]}
            return {"config": config, "feeds": subjects.own_feeds(token.id)}
        sizes = [*(await self._sizes(token, _named(request.subjects_filter))).items()]
        page = {subjects.events(task): size for task, size in sizes[request.offset :][:_NAMES_A_REPLY]}
        return {"state": {"subjects": page}, "total": len(sizes)}

    async def _last(self, token: Token, task: str | None) -> Stored | None:
        log = self._context.log
        if task is not None:
            may_see = task == subjects.RESTORE_MARK or await self._owner(task) == token.actor
            return await log.until_answered(partial(log.stream.last, task)) if may_see else None
        own, newest = [*await self._sizes(token, None)], []
        for start in range(0, len(own), _TASKS_A_PAGE):
            newest += (await log.until_answered(partial(log.stream.lasts, own[start : start + _TASKS_A_PAGE])))[-1:]
        return max(newest, key=lambda stored: stored.seq, default=None)

    async def _message(self, token: Token, request: _Request) -> dict[str, Any]:
        if not request.last_by_subj or (last := await self._last(token, _named(request.last_by_subj))) is None:
            return {"error": {"code": 404, "err_code": jetstream.NO_MESSAGE, "description": "no message found"}}
        data = base64.b64encode(last.data).decode()
        return {"message": {"subject": subjects.events(last.task), "seq": last.seq, "data": data}}

    async def _page(self, token: Token, task: str | None, after: int, limit: int) -> list[Stored]:
        log = self._context.log
        if task is not None:
            is_own = await self._owner(task) == token.actor
            return await log.until_answered(partial(log.stream.read, task, after, limit)) if is_own else []
        async for page in log.history(None, after):
            if own := [stored for stored in page if await self._owner(stored.task) == token.actor]:
                return own[:limit]
        return []

    async def _send_page(self, token: Token, request: _Request, reply: Callable[..., Awaitable[None]]) -> None:
        if request.last_by_subj:
            page = [last] if (last := await self._last(token, _named(request.last_by_subj))) else []
        else:
            limit = min(request.batch or 1, _MESSAGES_A_PAGE)
            page = await self._page(token, _named(request.next_by_subj), max(0, request.seq - 1), limit)
        for stored in page:
            await reply(stored.data, _headers(stored))
        if request.batch or not page:
            await reply(b"", {"Status": "204" if page else "404"})
