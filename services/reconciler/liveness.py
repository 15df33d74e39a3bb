"""Whether a lease's holder is still there. Only our own clock is read, so clocks need not agree."""

from dataclasses import dataclass

import anyio

from deadreckon.errors import Unavailable
from deadreckon.runtime.context import Context
from deadreckon.runtime.ports import NoAnswer, NoResponders
from deadreckon.schemas import subjects


@dataclass
class _Silence:
    seconds: float = 0.0
    asked_at: float = float("-inf")


class Liveness:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lease_seconds = context.settings.lease_seconds
        self.interval = min(1.0, self._lease_seconds / 4)
        self._workers: dict[str, _Silence] = {}

    def why_gone(self, worker: str) -> str | None:
        if self._context.home.is_dead(worker):
            return "its worker's process is dead"
        silence = self._workers.get(worker)
        return (
            f"its worker was silent for {self._lease_seconds:g} s"
            if silence and silence.seconds >= self._lease_seconds
            else None
        )

    async def watch(self, worker: str) -> None:
        """Ask the worker for a sign of life, unless that was just done."""
        now = anyio.current_time()
        if worker not in self._workers:
            self._workers = {w: s for w, s in self._workers.items() if now - s.asked_at < 2 * self._lease_seconds}
        silence = self._workers.setdefault(worker, _Silence())
        elapsed = now - silence.asked_at
        if elapsed < self.interval:
            return
        silence.asked_at = now
        try:
            await self._context.bus.request(subjects.heartbeat(worker), b"", self.interval)
        except (NoResponders, NoAnswer):
            # A long gap means that we were paused ourselves, and that is not the worker's silence.
            silence.seconds += elapsed if elapsed < 3 * self.interval else 0.0
            return
        except Unavailable:
            pass  # with our own connection down, the worker gets a whole lease time anew
        silence.seconds = 0.0
