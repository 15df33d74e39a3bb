"""`script:FILE` plays a JSON list, one reply a turn."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from deadreckon.config.files import read_text
from deadreckon.errors import ModelError, UsageError
from deadreckon.services.agent.model import Answer, OnText, Request, ToolCall

_SHAPE = (
    'It must be a list of replies like {"calls": [{"tool": "shell", "args": {"command": "make"}}]} or {"text": "done"}.'
)


class _Call(Struct, forbid_unknown_fields=True):
    tool: str
    args: Any = msgspec.field(default_factory=dict)


class _Reply(Struct, forbid_unknown_fields=True):
    text: str | None = None
    calls: list[_Call] | None = None


def _lower_keys(value: Any) -> Any:
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else value


def read_script(path: Path) -> list[_Reply]:
    try:
        replies = json.loads(read_text(path))
        if isinstance(replies, list):
            replies = [_lower_keys(reply) for reply in replies]
            for reply in replies:
                if isinstance(reply, dict) and isinstance(reply.get("calls"), list):
                    reply["calls"] = [_lower_keys(call) for call in reply["calls"]]
        return msgspec.convert(replies, list[_Reply])
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the script {path} is not valid: {error}. {_SHAPE}") from error


class ScriptModel:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._version: tuple[int, int] | None = None
        self._replies: list[_Reply] = []

    async def answer(self, request: Request, on_text: OnText) -> Answer:
        if request.turn is None:
            return Answer("")
        version = None
        with suppress(OSError):  # which reading it then explains
            status = self._path.stat()
            version = status.st_ctime_ns, status.st_size
        if version is None or version != self._version:
            self._replies, self._version = read_script(self._path), version
        if request.turn > len(self._replies):
            raise ModelError(f"the script {self._path} has no reply for turn {request.turn}. Add one, and resume.")
        reply = self._replies[request.turn - 1]
        if reply.text:
            await on_text(reply.text)
        calls = [ToolCall(f"call_{request.turn}_{i}", c.tool, c.args) for i, c in enumerate(reply.calls or (), 1)]
        return Answer(reply.text or "", calls)
