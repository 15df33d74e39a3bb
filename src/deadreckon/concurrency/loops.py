"""The event loop that our services run on."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import anyio
import uvloop

from deadreckon.concurrency import collector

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
