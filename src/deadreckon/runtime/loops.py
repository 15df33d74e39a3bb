"""The event loop that our services run on."""

from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import anyio
from uvloop import new_event_loop

__all__ = ["new_event_loop", "run"]

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


def run(main: Callable[[*Arguments], Awaitable[T]], *arguments: *Arguments) -> T:
    return anyio.run(main, *arguments, backend_options={"loop_factory": new_event_loop})
