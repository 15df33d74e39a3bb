"""What the agent needs of a model, whoever provides it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from deadreckon.errors import ModelError
from deadreckon.schemas.contracts import ToolDefinition
from deadreckon.schemas.values import RequestForm, Usage

Ending = Literal["whole", "cut", "refused", "broken", "overflow"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Any
    """JSON text as the model wrote it, or a value that is already parsed."""


@dataclass(frozen=True)
class Picture:
    media_type: str
    base64: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


@dataclass(frozen=True)
class PastCall:
    id: str
    name: str
    arguments: dict[str, Any]
    rewritten: bool
    """The original was not valid or is too large, so these arguments must be sent in its place."""
    result: str
    error: bool
    pictures: tuple[Picture, ...] = ()


@dataclass(frozen=True)
class PastReply:
    text: str
    calls: list[PastCall]
    raw: Any
    """The provider's own message, if the same model is asked again in the same way."""
    prefix: str | None = None


Message = str | PastReply


@dataclass(frozen=True)
class Request:
    turn: int | None
    """None for a request that is no turn of the conversation, such as a summary."""
    system: str
    messages: Callable[[], Awaitable[list[Message]]]
    tools: list[ToolDefinition] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    form: RequestForm = field(default_factory=RequestForm)
    cache_key: str = ""


@dataclass(frozen=True)
class Answer:
    text: str
    calls: list[ToolCall] = field(default_factory=list)
    raw: Any = None
    usage: Usage = field(default_factory=Usage)
    ending: Ending = "whole"
    reason: str = ""
    """For an ending that is not whole, with the server's own words."""
    request_digest: str | None = None
    """Of the body that a provider was sent."""
    prefix: str | None = None


OnText = Callable[[str], Awaitable[None]]


class Model(Protocol):
    async def answer(self, request: Request, on_text: OnText) -> Answer:
        """A reply that came to its end, or an error. It makes one request."""


class Transient(ModelError):
    """Waiting may cure it."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Overflow(ModelError):
    """The request is past the model's context."""


class BadRequest(ModelError):
    """The server does not take something in the request."""
