"""What the task's encrypted store keeps of a request and its reply. No projection and no audit bundle has it."""

import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import anyio

from deadreckon.errors import DeadreckonError
from deadreckon.runtime.context import Context
from deadreckon.schemas.values import Blob
from deadreckon.storage.repository import Repository

logger = logging.getLogger(__name__)

WithRepository = Callable[[Callable[[Repository], str]], Awaitable[str]]


class Kept(NamedTuple):
    """What a request's lookup needs."""

    arguments: Any
    secret: str
    """For the digests of arguments and entries that go into events."""

    def encoded(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decoded(cls, data: str) -> "Kept":
        return cls(*json.loads(data))


async def stored(context: Context, with_repository: WithRepository, data: bytes) -> Blob | None:
    """None if it is empty or the store fails, since the verdict matters more."""
    data = context.log.mask.value(data)
    with anyio.move_on_after(context.settings.lease_seconds):
        try:
            if data.strip():
                return Blob(await with_repository(lambda it: it.put_blob(data)), len(data), "reply")
        except DeadreckonError as error:
            logger.warning("a part of a request or its reply could not be stored: %s", error)
    return None
