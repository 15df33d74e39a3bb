"""Which services are about, by their heartbeats. Only our own clock is read, and nothing depends on its being right."""

import hashlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import anyio
import msgspec

from deadreckon.bus.ports import Bus, Message
from deadreckon.concurrency.groups import background_tasks
from deadreckon.schemas import subjects
from deadreckon.schemas.work import Presence

BEAT_SECONDS = 1.0
_MISSED_BEATS = 3
_GREETING_SECONDS = 0.03


def affinity(task: str, worker: str) -> bytes:
    """Rendezvous hashing: everyone ranks the workers alike, and a newcomer takes an even share from each."""
    return hashlib.sha256(f"{task}/{worker}".encode()).digest()


class Roster:
    def __init__(self, bus: Bus, describe: Callable[[], Presence]) -> None:
        self._bus, self._describe = bus, describe
        self._others: dict[tuple[str, str], Presence] = {}
        self._missed: dict[tuple[str, str], int] = {}
        self._echoes = 0
        self.on_change: Callable[[Presence], None] = lambda _: None
        """Called with whoever came or went."""

    def members(self, service: str, pool: str | None = None) -> list[Presence]:
        everyone = (self._describe(), *self._others.values())
        return [each for each in everyone if (each.service, each.pool) == (service, pool) and not each.leaving]

    def is_ours(self, task: str) -> bool:
        """Whether the task falls to us, of all who run our service."""
        me = self._describe()
        workers = [each.worker for each in self.members(me.service)]
        return len(workers) < 2 or min(workers, key=lambda worker: affinity(task, worker)) == me.worker

    @property
    def is_complete(self) -> bool:
        """Whether we have listened for long enough, with no break, to say that someone is not there."""
        return self._echoes > _MISSED_BEATS

    async def announce(self) -> None:
        await self._bus.publish(subjects.PRESENCE, msgspec.msgpack.encode(self._describe()))

    @asynccontextmanager
    async def attending(self) -> AsyncIterator[None]:
        async with self._bus.subscribe(subjects.PRESENCE) as messages, background_tasks() as group:
            group.start_soon(self._listen, messages)
            group.start_soon(self._beat)
            await anyio.sleep(_GREETING_SECONDS)
            try:
                yield
            finally:
                with anyio.move_on_after(0.1, shield=True):
                    farewell = msgspec.structs.replace(self._describe(), leaving=True)
                    await self._bus.publish(subjects.PRESENCE, msgspec.msgpack.encode(farewell))

    async def _beat(self) -> None:
        while True:
            echoes = self._echoes
            await self.announce()
            await anyio.sleep(BEAT_SECONDS)
            if self._echoes == echoes:  # we do not hear ourselves, so the silence of others says nothing
                self._echoes = 0
                continue
            for key in list(self._others):
                self._missed[key] += 1
                if self._missed[key] > _MISSED_BEATS:
                    del self._missed[key]
                    self.on_change(self._others.pop(key))

    async def _listen(self, messages: AsyncIterator[Message]) -> None:
        me, echoed_at = self._describe(), float("-inf")
        async for message in messages:
            with suppress(msgspec.DecodeError):
                other = msgspec.msgpack.decode(message.data, type=Presence)
                key = other.service, other.worker
                if key == (me.service, me.worker):
                    if anyio.current_time() - echoed_at > BEAT_SECONDS / 2:
                        self._echoes, echoed_at = self._echoes + 1, anyio.current_time()
                    continue
                earlier, self._others[key], self._missed[key] = self._others.get(key), other, 0
                if earlier is None or earlier.leaving != other.leaving:
                    self.on_change(other)
                if earlier is None:
                    await self.announce()  # a newcomer need not wait for our next beat
