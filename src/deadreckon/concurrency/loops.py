"""The event loop that our services run on, and how a signal ends its work."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, TypeVarTuple

import anyio
import uvloop

from deadreckon.concurrency import collector
from deadreckon.concurrency.groups import background_tasks

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_STDERR = 2


def new_event_loop() -> asyncio.AbstractEventLoop:
    # If stdin was closed, libuv would take its number, and abort when it came to close that.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    return uvloop.new_event_loop()


def run(main: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
    """For a process that is ours."""
    collector.take_over()
    return anyio.run(main, *arguments, backend_options={"loop_factory": new_event_loop})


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
