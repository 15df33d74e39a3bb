"""Ends a process's work in good order."""

import signal
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from deadreckon.concurrency.groups import background_tasks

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
