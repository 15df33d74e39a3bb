"""The event loop that our services run on."""

import gc
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import anyio
from uvloop import new_event_loop

__all__ = ["new_event_loop", "run"]

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def run(main: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
    """For a process that is ours."""
    # What the imports made stays for good, and a turn leaves hardly any cycles to collect.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    return anyio.run(main, *arguments, backend_options={"loop_factory": new_event_loop})
