"""The event loop that our services run on."""

import asyncio
import gc
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import anyio
import uvloop

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_STDERR = 2
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def new_event_loop() -> asyncio.AbstractEventLoop:
    # If stdin was closed, libuv would take its number, and abort when it came to close that.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    return uvloop.new_event_loop()


def run(main: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
    """For a process that is ours."""
    # What the imports made stays for good, and a turn leaves hardly any cycles to collect.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    return anyio.run(main, *arguments, backend_options={"loop_factory": new_event_loop})
