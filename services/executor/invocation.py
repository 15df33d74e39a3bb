"""Calls a function, sync or async, and turns however it ends into an outcome."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup

from deadreckon.bus.ports import Machine
from deadreckon.concurrency.waiting import Latch
from deadreckon.errors import describe
from deadreckon.projections.decide.attempts import Illustrated, Outcome, timed_out
from deadreckon.schemas.values import shorten
from deadreckon.services.executor.program import ToolRunner
from deadreckon.storage.jsonable import jsonable
from deadreckon.tools import images
from deadreckon.tools.definition import AlreadyDone, Call, ErrorReply, Rejected, Signature, Uncertain

logger = logging.getLogger(__name__)

# A coroutine is cancelled at its timeout, and gets this long to end.
_GRACE_SECONDS = 1.0


def _returned(value: object) -> Outcome:
    if isinstance(value, Illustrated):
        bare = value.receipt([images.not_shown("it was not stored")] * len(value.images))
        return Outcome("receipt", jsonable(bare), illustrated=value)
    return Outcome("receipt", bytes(value) if isinstance(value, bytes | bytearray) else jsonable(value))


def _raised(error: BaseException) -> Outcome:
    if not isinstance(error, Rejected | Uncertain | AlreadyDone | ErrorReply):
        logger.debug("a tool raised", exc_info=error)
        return Outcome("error", shorten(describe(error)), raised=error)
    reason = shorten(describe(error).partition(": ")[2] or "no reason given")
    if isinstance(error, ErrorReply):
        return Outcome("refusal" if error.is_harmless else "error", reason, raised=error)
    if isinstance(error, AlreadyDone):
        return Outcome("error", reason, already_done=True)
    return Outcome("refusal" if isinstance(error, Rejected) else "error", reason, error.retry_after)


async def invoke_built_in(function: Callable[[], Awaitable[object]]) -> Outcome:
    """On our own loop: these use the log, and keep their own time."""
    try:
        return _returned(await function())
    except Exception as error:
        return _raised(error)


class Invocation(NamedTuple):
    function: Callable[[], Any]
    is_async: bool = False
    """Then the call only makes a coroutine, and needs no thread."""
    caller: ToolRunner | None = None


def bound(signature: Signature, call: Call, arguments: dict[str, Any], caller: ToolRunner | None) -> Invocation:
    return Invocation(signature.bind(call, arguments), inspect.iscoroutinefunction(signature.function), caller)


async def _run(machine: Machine, invocation: Invocation, timeout: float) -> Outcome:
    function, is_async, caller = invocation
    began = machine.now()

    def call() -> Outcome | Awaitable[object]:
        try:
            value = caller(function) if caller else function()
        except BaseException as error:  # sys.exit in a tool must not end the worker
            return _raised(error)
        return value if inspect.isawaitable(value) else _returned(value)

    async def finish(start: Callable[[], Awaitable[object]]) -> Outcome:
        with anyio.move_on_after(timeout) as scope:
            try:
                return _returned(await start())
            except BaseException as error:
                if not scope.cancel_called:
                    return _raised(error)
        while machine.has_children_since(began):  # cancelling the wait for one leaves it running
            await anyio.sleep(0.1)
        return timed_out(timeout, over=True)

    if is_async and caller is None:
        return await machine.in_tool_loop(partial(finish, function))
    if is_async and caller is not None and caller.has_loop:
        ended = await caller.on_its_loop(function)
        try:
            return _returned(ended.result())
        except BaseException as error:
            return _raised(error)
    started = await machine.in_thread(call)
    return started if isinstance(started, Outcome) else await machine.in_tool_loop(partial(finish, lambda: started))


async def invoke(
    machine: Machine,
    invocation: Invocation,
    timeout: float,
    stragglers: TaskGroup,
    on_late: Callable[[Outcome], Awaitable[None]] | None = None,
) -> Outcome:
    """A thread cannot be ended. If it outlives the timeout or our caller, `on_late` gets whatever it comes to."""
    outcomes: list[Outcome] = []
    done, waiting = Latch(), True

    async def run() -> None:
        outcomes.append(await _run(machine, invocation, timeout))
        done.open()
        if not waiting and on_late is not None:
            await anyio.lowlevel.checkpoint_if_cancelled()  # the end of the worker is no outcome
            await on_late(outcomes[0])

    stragglers.start_soon(run)
    try:
        await done.wait(timeout + min(_GRACE_SECONDS, timeout / 4))
    finally:
        waiting = False
    return outcomes[0] if outcomes else timed_out(timeout, over=False)
