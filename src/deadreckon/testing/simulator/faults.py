"""A network that delays, loses, repeats and cuts off, with given odds."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import anyio

from deadreckon.bus.ports import Conflict, NoAnswer, Stored
from deadreckon.testing.simulator.network import Connection, Network, Subscription

_APPEND_TIMEOUT_SECONDS = 2.0
_LONGEST_DELAY_SECONDS = 3.0


@dataclass(frozen=True)
class FaultOdds:
    """Chances, for each message."""

    delay: float = 0.0
    loss: float = 0.0
    redelivery: float = 0.0
    lost_acknowledgement: float = 0.0
    late_append: float = 0.0
    stale_read: float = 0.0


class FaultyNetwork(Network):
    def __init__(self, chance: random.Random) -> None:
        super().__init__()
        self.chance, self.odds = chance, FaultOdds()
        self.injected: Counter[str] = Counter()
        self.on_store: Callable[[FaultyConnection, Stored], None] = lambda *_: None

    def strikes(self, fault: str) -> bool:
        odds: float = getattr(self.odds, fault)
        if not odds or self.chance.random() >= odds:
            return False
        self.injected[fault] += 1
        return True

    def lag(self) -> float:
        return float(_LONGEST_DELAY_SECONDS * self.chance.random() ** 4)

    def connect(self) -> "FaultyConnection":
        return FaultyConnection(self)

    def deliver(self, receiver: Subscription, item: object) -> None:
        restarts = self.restarts

        def arrive() -> None:
            if restarts == self.restarts and not getattr(receiver.connection, "deaf", False):
                receiver.put(item)

        if self.strikes("loss"):
            return
        if isinstance(item, Stored) and self.strikes("redelivery"):
            asyncio.get_running_loop().call_later(self.lag(), arrive)
        if self.strikes("delay"):
            asyncio.get_running_loop().call_later(self.lag(), arrive)
        else:
            arrive()


class FaultyConnection(Connection):
    _network: FaultyNetwork
    deaf = False
    """Cut off without the server's knowing: it seems to be there, and nothing passes either way."""
    worker = ""

    async def _hop(self) -> None:
        if self._network.strikes("delay"):
            await anyio.sleep(self._network.lag())
        if self.deaf:
            await anyio.sleep(_APPEND_TIMEOUT_SECONDS)
            raise NoAnswer("nothing answers")
        await super()._hop()

    async def publish(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> None:
        await (anyio.lowlevel.checkpoint() if self.deaf else super().publish(subject, data, headers))

    def _store(self, task: str, data: bytes, expected: int) -> int:
        seq = super()._store(task, data, expected)
        self._network.on_store(self, Stored(task, seq, data))
        return seq

    async def append(self, task: str, data: bytes, event_type: str, expected: int) -> int:
        network, restarts = self._network, self._network.restarts

        def land() -> None:
            try:
                if restarts == network.restarts:
                    self._store(task, data, expected)
            except Conflict:
                network.injected["late_append_refused"] += 1

        if self.up and network.strikes("late_append"):
            asyncio.get_running_loop().call_later(_APPEND_TIMEOUT_SECONDS + network.lag(), land)
            await anyio.sleep(_APPEND_TIMEOUT_SECONDS)
            raise NoAnswer("the append timed out, and is still on its way")
        seq = await super().append(task, data, event_type, expected)
        if network.strikes("lost_acknowledgement"):
            raise NoAnswer("the acknowledgement was lost")
        return seq

    async def read(self, task: str | None, after: int, limit: int = 4096) -> list[Stored]:
        page = await super().read(task, after, limit)
        is_stale = page and self._network.strikes("stale_read")
        return page[: self._network.chance.randrange(len(page))] if is_stale else page
