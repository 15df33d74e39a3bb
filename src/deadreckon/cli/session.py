"""The frame around a command: settings and a connection."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, TypeVar

from deadreckon import client
from deadreckon.errors import UsageError

T = TypeVar("T")


def with_client(
    action: Callable[..., Awaitable[T]], *arguments: object, actor: str | None = None, outage: float | None = None
) -> T:
    from deadreckon.concurrency import loops
    from deadreckon.config import settings as configuration
    from deadreckon.host import log_output

    settings = configuration.load(actor=actor)
    if actor is not None and settings.token:
        raise UsageError("with a token the actor is the token's. Drop --by.")
    log_output.for_a_command(logging.WARNING)

    async def main() -> T:
        async with client.control.connected(settings, outage) as control:
            return await action(control, *arguments)

    return loops.run(main)


def connected(command: Callable[..., Awaitable[T]]) -> Callable[..., T]:
    """Makes a command of an async function whose first argument is the connection."""

    @wraps(command)
    def run(actor: str | None = None, **parameters: Any) -> T:
        return with_client(partial(command, **parameters), actor=actor)

    return run
