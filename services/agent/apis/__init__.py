"""The three APIs that models speak. They need no SDK, so a replay builds a request with the code that sent it."""

import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple

from deadreckon.schemas.values import Api
from deadreckon.services.agent.apis import chat, messages, responses
from deadreckon.services.agent.apis.common import DIGEST_CHARS, Body, Reader, Written
from deadreckon.services.agent.model import Message, Request


class Wire(NamedTuple):
    path: str
    write: Callable[[str, Request, list[Message]], Written]
    reader: Callable[[int | None], Reader]
    """For the reply to this turn."""


WIRES: dict[Api, Wire] = {
    "chat": Wire("/chat/completions", chat.write, chat.ChatReader),
    "responses": Wire("/responses", responses.write, responses.ResponsesReader),
    "messages": Wire("/v1/messages", messages.write, messages.MessagesReader),
}


async def write(name: str, request: Request) -> Written:
    return WIRES[request.form.api].write(name, request, await request.messages())


def digest(body: Body) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:DIGEST_CHARS]
