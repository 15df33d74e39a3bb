"""Pauses that grow while something keeps failing."""

import anyio


class Backoff:
    def __init__(self, shortest: float, longest: float, factor: float = 2.0, *, first_at_once: bool = False) -> None:
        self._shortest, self._longest, self._factor = shortest, longest, factor
        self.seconds = 0.0 if first_at_once else shortest

    def reset(self) -> None:
        self.seconds = self._shortest

    def take(self) -> float:
        """The next pause. The one after it is longer."""
        pause = self.seconds
        self.seconds = min(max(self._factor * pause, self._shortest), self._longest)
        return pause

    async def sleep(self) -> None:
        await anyio.sleep(self.take())
