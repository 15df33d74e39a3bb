"""What the agent needs of a model, whoever provides it."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from deadreckon.errors import ModelError
from deadreckon.schemas.contracts import ToolDefinition
from deadreckon.schemas.values import Usage

REQUEST_SECONDS = 600.0

_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|prompt is too long|too many tokens|maximum context|request_too_large", re.I
)


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Any
    """JSON text as the model wrote it, or a value that is already parsed."""


@dataclass(frozen=True)
class PastCall:
    id: str
    name: str
    arguments: dict[str, Any]
    rewritten: bool
    """The original was not valid or is too large, so these arguments must be sent in its place."""
    result: str
    error: bool


@dataclass(frozen=True)
class PastReply:
    text: str
    calls: list[PastCall]
    raw: Any
    """The provider's own message, if the same provider is asked again."""


Message = str | PastReply


@dataclass(frozen=True)
class Request:
    turn: int | None
    """None for a request that is no turn of the conversation, such as a summary."""
    system: str
    messages: Callable[[], Awaitable[list[Message]]]
    tools: list[ToolDefinition] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Answer:
    text: str
    calls: list[ToolCall] = field(default_factory=list)
    raw: Any = None
    usage: Usage = field(default_factory=Usage)
    cut_short: bool = False
    request_digest: str | None = None
    """Of the body that a provider was sent."""


OnText = Callable[[str], Awaitable[None]]


class Model(Protocol):
    async def answer(self, request: Request, on_text: OnText) -> Answer:
        """A complete reply, or an error. It makes one request."""


class Transient(ModelError):
    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Overflow(ModelError):
    """The request is past the model's context."""


def from_status(status: int, message: str, headers: Mapping[str, str], key_variable: str) -> ModelError:
    """`status` is 200 for an error that came in the middle of a stream."""
    text = f"the model's server answered {status}: {message}"
    if status == 413 or (status != 429 and _OVERFLOW.search(message)):
        return Overflow(text)
    if status in (401, 403):
        return ModelError(f"the model's server refused the key ({status}). Check {key_variable}.")
    if status in (200, 408, 409, 429) or status >= 500:
        seconds = headers.get("retry-after", "")
        return Transient(text, float(seconds) if re.fullmatch(r"\d+(\.\d+)?", seconds) else None)
    return ModelError(text)


def unique_id(proposed: object, taken: list[ToolCall], turn: int | None) -> str:
    """Some servers give calls no id, or all the same one."""
    usable = isinstance(proposed, str) and 0 < len(proposed) <= 2048 and proposed.isprintable()
    return str(proposed) if usable and all(call.id != proposed for call in taken) else f"call_{turn}_{len(taken) + 1}"


def count(value: object) -> int:
    return value if isinstance(value, int) and 0 <= value < 2**40 else 0
