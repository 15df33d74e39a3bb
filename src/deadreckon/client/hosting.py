"""Where a worker runs registered programs."""

import asyncio
import threading
from contextlib import suppress
from functools import cache
from os import getpid
from typing import TYPE_CHECKING

from deadreckon.client.bridge import InProgram
from deadreckon.schemas import events as ev

if TYPE_CHECKING:
    from deadreckon.services.executor.service import Berth


@cache
def _shared_loop(_process: int) -> asyncio.AbstractEventLoop:
    """Apart from ours, so that a program that blocks it cannot silence a heartbeat."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # with which asyncio lets one task end the whole loop
                loop.run_forever()

    threading.Thread(target=run, name="deadreckon-programs", daemon=True).start()
    return loop


class ProgramHost:
    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Async programs run on `loop`: the user's, so that they can share its clients and queues."""
        self._loop = loop

    def loop(self) -> asyncio.AbstractEventLoop:
        return self._loop or _shared_loop(getpid())

    def tool_runner(self) -> InProgram:
        return InProgram(None, self.loop())

    async def __call__(self, berth: "Berth") -> ev.Unloaded | None:
        from deadreckon.client.program.served import ServedRun  # which a worker with no program does without

        return await ServedRun(berth, self.loop).serve()
