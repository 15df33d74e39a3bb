"""Threads for our own short calls that block, such as an fsync. Starting one costs more than such a call."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from deadreckon.concurrency.waiting import Latch

_IDLE_SECONDS = 5.0


class SpareThreads:
    """For one event loop. No call waits for another, and a thread ends when it has been idle for a while."""

    def __init__(self) -> None:
        self._calls = SimpleQueue[Callable[[], None]]()
        self._idle = SimpleQueue[None]()
        """An entry for each thread that waits for a call and has not been promised one."""

    async def run(self, function: Callable[[], object]) -> None:
        """If the caller is cancelled, the function runs on."""
        done, errors = Latch(), list[BaseException]()

        def call() -> None:
            try:
                function()
            except BaseException as error:
                errors.append(error)
            self._idle.put(None)
            done.open_from_thread()

        if not self._take_idle():
            threading.Thread(target=self._serve, daemon=True).start()
        self._calls.put(call)
        await done.wait()
        if errors:
            raise errors[0]

    def _take_idle(self) -> bool:
        try:
            self._idle.get_nowait()
        except Empty:
            return False
        return True

    def _serve(self) -> None:
        while True:
            try:
                self._calls.get(timeout=_IDLE_SECONDS)()
            except Empty:
                if self._take_idle():
                    return
