"""What every service offers to the process that hosts it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import anyio
from anyio.abc import TaskStatus


@dataclass
class Endpoint:
    """A subject that a service answers on, and how that has gone."""

    name: str
    subject: str
    queue: str
    requests: int = 0
    errors: int = 0
    last_error: str = ""
    """Its code alone: the message may hold what an erasure must not miss."""
    seconds: float = 0.0

    def count(self, started: float, error: str | None) -> None:
        self.requests, self.seconds = self.requests + 1, self.seconds + anyio.current_time() - started
        if error is not None:
            self.errors, self.last_error = self.errors + 1, error


class Metric(NamedTuple):
    name: str
    kind: Literal["gauge", "counter"]
    help: str
    samples: Mapping[str, float] | float
    label: str = ""
    """What the keys of `samples` are values of."""


class Service(ABC):
    @abstractmethod
    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None: ...

    @property
    def endpoints(self) -> list[Endpoint]:
        return []

    def describe(self) -> dict[str, str]:
        """For discovery."""
        return {}

    async def measure(self) -> list[Metric]:
        return []

    async def has_more_to_do(self) -> bool:
        """Whether a background process must stay for it, though nobody uses the home."""
        return False

    async def drain(self) -> None:  # noqa: B027
        """Take nothing new, and return when what was taken is done."""
