"""Requests between services. Work may take hours: the caller keeps asking the worker that took it."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import msgspec
from anyio.abc import TaskGroup, TaskStatus

from deadreckon import errors
from deadreckon.errors import DeadreckonError, Unavailable
from deadreckon.runtime.ports import Bus, Machine, Message, NoResponders
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.commands import Problem
from deadreckon.schemas.work import WorkReply, WorkRequest

logger = logging.getLogger(__name__)
T = TypeVar("T")

_HOLD_SECONDS = 1.0
_ANSWER_SECONDS = 4.0
_RESULT_KEPT_SECONDS = 10.0


async def answer(bus: Bus, request: Message, data: bytes) -> None:
    # The server does not check reply subjects against permissions; a caller could aim ours at the stream.
    if request.reply.startswith(subjects.INBOX_PREFIX):
        await bus.publish(request.reply, data)


def problem(error: Exception) -> Problem:
    if isinstance(error, DeadreckonError):
        return Problem(error.code, str(error))
    if isinstance(error, OSError):
        return Problem("error", f"{error.filename or 'a file in DEADRECKON_HOME'}: {error.strerror or error}")
    logger.error("a request hit a bug", exc_info=error)
    return Problem("bug", f"{errors.describe(error)}. This is a bug in deadreckon; the service logged its traceback.")


@dataclass
class Caller:
    bus: Bus
    machine: Machine
    patience: float
    """For how long a service may be silent before we give up."""

    async def call(self, service: str, scope: str, request: object, result: type[T]) -> T:
        """The work may be done twice, if its worker dies or an answer is lost."""
        work_id, body = self.machine.random_bytes(12).hex(), msgspec.Raw(msgspec.msgpack.encode(request))
        worker: str | None = None
        received = bytearray()
        heard_at, delay = anyio.current_time(), 0.005
        while True:
            asked = WorkRequest(work_id, body) if worker is None else WorkRequest(work_id, offset=len(received))
            try:
                subject = subjects.work(service, worker or scope)
                data = await self.bus.request(subject, msgspec.msgpack.encode(asked), _ANSWER_SECONDS)
            except Unavailable as error:
                if anyio.current_time() - heard_at > self.patience:
                    raise Unavailable(
                        f"no {service} answers ({error}). Start one: deadreckon serve {service}"
                    ) from error
                if isinstance(error, NoResponders):
                    worker, received = None, bytearray()
                await anyio.sleep(delay)
                delay = min(1.5 * delay, 0.25)
                continue
            reply = msgspec.msgpack.decode(data, type=WorkReply)
            heard_at, worker = anyio.current_time(), reply.worker
            if reply.error is not None and reply.error.code == "forgotten":
                worker, received = None, bytearray()
            elif reply.error is not None:
                raise errors.from_code(reply.error.code, reply.error.message)
            elif reply.total is not None:
                received += reply.part
                if len(received) >= reply.total:
                    return msgspec.msgpack.decode(received, type=result)


@dataclass
class _Work:
    done: anyio.Event = field(default_factory=anyio.Event)
    result: bytes = b""
    error: Problem | None = None
    asked_at: float = 0.0


class Server:
    def __init__(self, bus: Bus, worker: str, requests: Any, handle: Callable[[Any], Awaitable[object]]) -> None:
        self._bus, self._worker, self._handle = bus, worker, handle
        self._decoder = msgspec.msgpack.Decoder(requests)
        self._work: dict[str, _Work] = {}

    async def serve(
        self, service: str, shared: Sequence[str], *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED
    ) -> None:
        """Answer on this worker's own subject, and take turns with others on the shared scopes."""
        async with AsyncExitStack() as stack:
            sources = [
                await stack.enter_async_context(self._bus.subscribe(subjects.work(service, scope), queue=service))
                for scope in (self._worker, *shared)
            ]
            async with anyio.create_task_group() as group:
                for source in sources:
                    group.start_soon(self._receive, source, group)
                task_status.started()
                while True:
                    await anyio.sleep(_RESULT_KEPT_SECONDS)
                    old = anyio.current_time() - _RESULT_KEPT_SECONDS
                    self._work = {i: w for i, w in self._work.items() if not w.done.is_set() or w.asked_at > old}

    async def _receive(self, messages: AsyncIterator[Message], group: TaskGroup) -> None:
        async for message in messages:
            group.start_soon(self._respond, message, group)

    async def _respond(self, message: Message, group: TaskGroup) -> None:
        try:
            request = msgspec.msgpack.decode(message.data, type=WorkRequest)
            if request.id not in self._work and request.body:
                body = self._decoder.decode(request.body)
                self._work[request.id] = _Work()
                group.start_soon(self._perform, self._work[request.id], body)
        except (msgspec.DecodeError, RecursionError) as error:
            reply = WorkReply(self._worker, error=Problem("invalid", f"the request is not valid: {error}"))
        else:
            reply = await self._progress(request)
        await answer(self._bus, message, msgspec.msgpack.encode(reply))

    async def _progress(self, request: WorkRequest) -> WorkReply:
        if (work := self._work.get(request.id)) is None:
            return WorkReply(self._worker, error=Problem("forgotten", "ask again"))
        work.asked_at = anyio.current_time()
        with anyio.move_on_after(_HOLD_SECONDS):
            await work.done.wait()
        if not work.done.is_set():
            return WorkReply(self._worker)
        part = work.result[request.offset : request.offset + limits.MESSAGE_BYTES]
        return WorkReply(self._worker, len(work.result), part, work.error)

    async def _perform(self, work: _Work, body: object) -> None:
        try:
            work.result = msgspec.msgpack.encode(await self._handle(body))
        except Exception as error:
            work.error = problem(error)
        work.done.set()
