"""The frame around a command: settings, a connection, and signals."""

import logging
import signal
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from deadreckon.cli import logs
from deadreckon.client.control import connected
from deadreckon.concurrency import loops
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config import settings as configuration
from deadreckon.errors import UsageError
from deadreckon.log.outages import OUTAGE_SECONDS

T = TypeVar("T")


async def until_signalled(
    work: Callable[[], Awaitable[T]], instead: Callable[[], T], first: Callable[[], Awaitable[None]] | None = None
) -> T:
    """A first Ctrl-C or SIGTERM winds the work up in good order; a second ends the process."""
    results: list[T] = []
    async with background_tasks() as group:

        async def watch(*, task_status: Any) -> None:
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
                numbers.append(signal.SIGHUP)
            with anyio.open_signal_receiver(*numbers) as received:
                task_status.started()
                await anext(received)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if first is not None:
                await first()
            group.cancel_scope.cancel()

        await group.start(watch)
        results.append(await work())
    return results[0] if results else instead()


def with_client(
    action: Callable[..., Awaitable[T]], *arguments: object, actor: str | None = None, outage: float = OUTAGE_SECONDS
) -> T:
    settings = configuration.load(actor=actor)
    if actor is not None and settings.token:
        raise UsageError("with a token the actor is the token's. Drop --by.")
    logs.for_a_command(logging.WARNING)

    async def main() -> T:
        async with connected(settings, outage) as client:
            return await action(client, *arguments)

    return loops.run(main)
