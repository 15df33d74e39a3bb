"""The inbox's items about schedules. Only control knows them, and no page should wait for it."""

from contextlib import suppress

import anyio

from deadreckon.client import schedules
from deadreckon.client.control import ControlClient
from deadreckon.errors import DeadreckonError
from deadreckon.projections.views.inbox import Item

_PAUSE_SECONDS = 3.0


class StuckSchedules:
    def __init__(self, client: ControlClient) -> None:
        self._client = client
        self.items: list[Item] = []

    async def read(self) -> None:
        with suppress(DeadreckonError):
            self.items = await schedules.inbox(self._client)

    async def keep_current(self) -> None:
        while True:
            await self.read()
            await anyio.sleep(_PAUSE_SECONDS)
