"""A task as a program steers and watches it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar

from deadreckon.client import submitted
from deadreckon.client.bridge import Held, blocked_on
from deadreckon.client.engine import Engine
from deadreckon.client.submitted import Cursor, Event
from deadreckon.concurrency.waiting import awaited
from deadreckon.projections.views.summary import Summary
from deadreckon.schemas import commands as cmd
from deadreckon.schemas.values import Verdict

Done = TypeVar("Done")

_LAST = 2**53


class _Handle(Generic[Done]):
    def __init__(self, engine: Held[Engine], task_id: str, finish: Callable[[Future[None]], Done], hosts: bool) -> None:
        self.id = task_id
        self._engine, self._finish, self._hosts = engine, finish, hosts

    def _command(self, kind: type[cmd.Command], **fields: Any) -> Done:
        async def send(engine: Engine) -> None:
            await submitted.command(engine, kind, self.id, fields)
            if self._hosts:
                await submitted.host(engine, self.id)

        return self._finish(self._engine.run(send))

    def send(self, text: str) -> Done:
        """Steer it, or continue it if it has finished."""
        return self._command(cmd.Send, text=text)

    def approve(self, op: str, note: str = "") -> Done:
        return self._command(cmd.Approve, op=op, note=note)

    def deny(self, op: str, note: str = "") -> Done:
        return self._command(cmd.Deny, op=op, note=note)

    def accept(self, note: str = "") -> Done:
        """Accept a looser policy or contract, or a program's new path."""
        return self._command(cmd.Accept, note=note)

    def resolve(self, op: str, verdict: Verdict, note: str, *, retry: bool = False, receipt: Any = None) -> Done:
        return self._command(cmd.Resolve, op=op, verdict=verdict, note=note, retry=retry, receipt=receipt)

    def undo(self, op: str, note: str = "", *, by_hand: bool = False) -> Done:
        """With `by_hand` nothing runs, and the note records how you reversed it yourself."""
        return self._command(cmd.UndoByHand if by_hand else cmd.Undo, op=op, note=note)

    def stop(self, note: str = "", *, everything: bool = False) -> Done:
        return self._command(cmd.Stop, scope="all" if everything else "exchange", note=note)

    def _show(self) -> Future[Summary]:
        return self._engine.run(lambda engine: submitted.show(engine, self.id))

    def _cursor(self) -> Future[Held[Cursor]]:
        @asynccontextmanager
        async def reading(engine: Engine) -> AsyncIterator[Cursor]:
            async with engine.following(self.id) as (_, live):
                yield Cursor(engine, live)

        async def start(engine: Engine) -> Held[Cursor]:
            return Held(lambda: reading(engine), f"the events of {self.id} are no longer being read")

        return self._engine.run(start)


class TaskHandle(_Handle[Awaitable[None]]):
    async def show(self) -> Summary:
        """What `deadreckon show --json` prints."""
        return await awaited(self._show())

    async def events(self, after: int = 0) -> AsyncIterator[Event]:
        """Those past this position, as they come, until the task ends or needs a person."""
        cursor = await awaited(self._cursor())
        try:
            await awaited(cursor.entered)
            while events := await awaited(cursor.run(lambda reader: reader.more(after))):
                for event in events:
                    yield event
        finally:
            cursor.leave()

    async def wait(self) -> Summary:
        """Until the task ends or needs a person."""
        async for _ in self.events(_LAST):
            pass
        return await self.show()


class BlockingTaskHandle(_Handle[None]):
    def show(self) -> Summary:
        return blocked_on(self._show())

    def events(self, after: int = 0) -> Iterator[Event]:
        cursor = blocked_on(self._cursor())
        try:
            blocked_on(cursor.entered)
            while events := blocked_on(cursor.run(lambda reader: reader.more(after))):
                yield from events
        finally:
            cursor.leave()

    def wait(self) -> Summary:
        for _ in self.events(_LAST):
            pass
        return self.show()
