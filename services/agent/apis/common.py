"""What the APIs share. Replies stay plain JSON, so that signatures and unknown fields survive."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from deadreckon.schemas.values import Usage, shorten
from deadreckon.services.agent.model import Answer, Ending, ToolCall, Transient

Body = dict[str, Any]

DIGEST_CHARS = 16
CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}


class Written(NamedTuple):
    body: Body
    prefix: str | None = None
    """What the reply's thinking will be bound to."""


class StreamError(Exception):
    """The server reported an error as an event of the stream."""

    def __init__(self, body: object) -> None:
        self.body = body


class Reader(ABC):
    """Puts a reply together from the events of its stream."""

    def __init__(self, turn: int | None) -> None:
        self._turn = turn
        self._calls: list[ToolCall] = []
        self.price_terms: dict[str, str] = {}
        """What the server says of the rate that it charged, as genai-prices names it."""

    @abstractmethod
    def take(self, event: dict[str, Any]) -> str:
        """Returns any text that is to be shown live."""

    @abstractmethod
    def finish(self) -> Answer: ...

    def _add_call(self, proposed_id: object, name: object, arguments: Any) -> str:
        """Returns the call's id. Some servers give calls none, or all the same one."""
        usable = isinstance(proposed_id, str) and 0 < len(proposed_id) <= 2048 and proposed_id.isprintable()
        unique = usable and all(call.id != proposed_id for call in self._calls)
        call_id = str(proposed_id) if unique else f"call_{self._turn}_{len(self._calls) + 1}"
        self._calls.append(ToolCall(call_id, str(name or ""), arguments))
        return call_id

    def _note_price_terms(self, source: Mapping[str, Any], name: str) -> None:
        if isinstance(value := source.get(name), str):
            self.price_terms[name] = value


def broke_off() -> Transient:
    return Transient("the model's reply broke off before its end")


def ending_of(label: object, known: Mapping[str, Ending], words: object = "") -> tuple[Ending, str]:
    """Only an ending that is known to be good makes an answer."""
    ending, said = known.get(str(label), "broken"), f": {shorten(str(words), 1000)}" if words else ""
    what = "the model refused, or its reply was filtered" if ending == "refused" else "the reply did not end well"
    return ending, f"{what} ({shorten(str(label), 100)}){said}"


def count(usage: Any, *path: str) -> int:
    for name in path:
        usage = usage.get(name) if isinstance(usage, dict) else None
    return usage if isinstance(usage, int) and 0 <= usage < 2**40 else 0


def openai_usage(usage: Any, inputs: str, outputs: str) -> Usage:
    """The two APIs differ in these names alone."""
    cached = count(usage, f"{inputs}_details", "cached_tokens") or count(usage, "prompt_cache_hit_tokens")
    written = count(usage, f"{inputs}_details", "cache_write_tokens")
    reasoning = count(usage, f"{outputs}_details", "reasoning_tokens")
    # Google and xAI leave reasoning out of the output, and bill it.
    output = max(count(usage, outputs), count(usage, "total_tokens") - count(usage, inputs) if reasoning else 0)
    return Usage(count(usage, inputs), output, cached, written, reasoning)
