"""Simulated files take no time. In some runs the whole-tree work does, so that the model is asked meanwhile."""

import random

import anyio

from deadreckon.bus.ports import Message
from deadreckon.runtime.context import Context
from deadreckon.schemas import work
from deadreckon.services.executor.head_start import PATIENCE_SECONDS
from deadreckon.services.snapshotter.service import Snapshotter

_SLOW_EVERY = 5


class Slowness:
    def __init__(self, seed: int) -> None:
        self.is_slow, self._chance = seed % _SLOW_EVERY == 2, random.Random(seed)

    async def pause(self, request: work.SnapshotterRequest) -> None:
        is_first = isinstance(request, work.Checkpoint) and request.place.is_new
        if self.is_slow and (is_first or isinstance(request, work.Seed | work.Restore)):
            await anyio.sleep(PATIENCE_SECONDS * self._chance.choice((1, 1.05, 1.5, 2)))


class SlowSnapshotter(Snapshotter):
    def __init__(self, context: Context, slowness: Slowness) -> None:
        super().__init__(context, [context.home.host])
        self._slowness = slowness

    async def _handle(self, request: work.SnapshotterRequest, message: Message) -> object:
        await self._slowness.pause(request)
        return await super()._handle(request, message)
