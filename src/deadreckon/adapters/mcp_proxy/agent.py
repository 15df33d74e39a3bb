"""What a link needs of an agent, whichever version of the protocol the agent speaks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import get_args

from mcp.types import LoggingLevel, ProgressToken

from deadreckon.adapters.mcp_proxy.dialect import Json, Params

IDLE_SECONDS = 1800
"""How long we keep what an agent may come back for."""
LOG_LEVELS: tuple[str, ...] = get_args(LoggingLevel)
"""From the least to the most severe."""


class Asking(ABC):
    """One request of an agent, with the way back to it."""

    capabilities: Json
    progress_token: ProgressToken | None = None
    log_level: str | None = None
    """The least severe that it wants, or None for no logs."""

    @property
    @abstractmethod
    def present(self) -> bool:
        """Whether the agent is waiting for the result right now."""

    @abstractmethod
    async def notify(self, method: str, params: Params) -> None: ...

    @abstractmethod
    async def ask(self, questions: Json) -> Json:
        """Takes a method and params under each key, and gives a result under each. Raises MCPError."""

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        if self.progress_token is not None:
            params = {"progressToken": self.progress_token, "progress": progress, "total": total, "message": message}
            await self.notify("notifications/progress", {name: v for name, v in params.items() if v is not None})


class Agent(ABC):
    hello: Json
    """Its `initialize`, or what stands in for that."""
    stateless: bool

    @abstractmethod
    async def ask(self, method: str, params: Params) -> Json:
        """For a question that comes while none of its requests is with that server."""

    @abstractmethod
    async def tell(self, method: str, params: Params, askings: Sequence[Asking]) -> None:
        """`askings` are with the server that said it, and are present."""
