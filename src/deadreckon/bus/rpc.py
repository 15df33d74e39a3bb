"""Requests between services. Work may take hours: the caller keeps asking the worker that took it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import msgspec
from anyio.abc import TaskGroup, TaskStatus

from deadreckon import errors
from deadreckon.bus.ports import Bus, Machine, Message, NoResponders
from deadreckon.bus.service import Endpoint, Service
from deadreckon.concurrency.backoff import Backoff
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import DeadreckonError, Unavailable
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.commands import Problem
from deadreckon.schemas.work import WorkReply, WorkRequest

logger = logging.getLogger(__name__)
T = TypeVar("T")

_HOLD_SECONDS = 1.0
_ANSWER_SECONDS = 4.0
_RESULT_KEPT_SECONDS = 10.0


async def answer(bus: Bus, request: Message, data: bytes, headers: dict[str, str] | None = None) -> None:
    # The server does not check reply subjects against permissions; a caller could aim ours at the stream.
    if request.reply.startswith((subjects.INBOX_PREFIX, subjects.IMPORTED_REPLY_PREFIX)):
        await bus.publish(request.reply, data, headers)


def problem(error: Exception) -> Problem:
    if isinstance(error, DeadreckonError):
        return Problem(error.code, str(error), getattr(error, "retry_after", None))
    if isinstance(error, OSError):
        return Problem("error", f"{error.filename or 'a file in DEADRECKON_HOME'}: {error.strerror or error}")
    logger.error("a request hit a bug", exc_info=error)
    return Problem("bug", f"{errors.describe(error)}. This is a bug in deadreckon; the service logged its traceback.")


@dataclass
class RpcClient:
    bus: Bus
    machine: Machine
    patience: float
    """For how long a service may be silent before we give up."""
    familiar: dict[str, str] | None = None
    """If given, the worker to try first for each service: the last that answered, whose caches are warm."""

    async def call(self, service: str, scope: str, request: object, result: type[T]) -> T:
        """The work may be done twice, if its worker dies or an answer is lost."""
        work_id, body = self.machine.random_bytes(12).hex(), msgspec.Raw(msgspec.msgpack.encode(request))
        worker: str | None = None
        received = bytearray()
        heard_at, backoff = anyio.current_time(), Backoff(0.005, 0.25, 1.5)
        familiar = self.familiar if self.familiar is not None else {}
        while True:
            first_choice = familiar.pop(service, None)
            asked = WorkRequest(work_id, body) if worker is None else WorkRequest(work_id, offset=len(received))
            try:
                subject = subjects.work(service, worker or first_choice or scope)
                data = await self.bus.request(subject, msgspec.msgpack.encode(asked), _ANSWER_SECONDS)
            except Unavailable as error:
                if anyio.current_time() - heard_at > self.patience:
                    name = "control" if service in subjects.GRANTS else service
                    raise Unavailable(f"no {name} answers ({error}). Start one: deadreckon serve {name}") from error
                if isinstance(error, NoResponders):
                    worker, received = None, bytearray()
                await anyio.sleep(0 if first_choice else backoff.take())
                continue
            reply = msgspec.msgpack.decode(data, type=WorkReply)
            heard_at, worker = anyio.current_time(), reply.worker
            if reply.error is not None and reply.error.code == "forgotten":
                worker, received = None, bytearray()
                await anyio.sleep(backoff.seconds)
            elif reply.error is not None:
                raise errors.from_code(reply.error.code, reply.error.message, reply.error.retry_after)
            elif reply.total is not None:
                received += reply.part
                if len(received) >= reply.total:
                    familiar[service] = reply.worker
                    return msgspec.msgpack.decode(received, type=result)


@dataclass(eq=False)
class _Asker:
    message: Message
    offset: int


@dataclass
class _Work:
    done: bool = False
    result: bytes = b""
    error: Problem | None = None
    asked_at: float = 0.0
    held: dict[_Asker, asyncio.TimerHandle] = field(default_factory=dict)
    """Those who are answered when it is done, or else told in a while that it goes on."""


class Server:
    """Answers on this worker's own subject, and takes turns with others on the shared scopes."""

    def __init__(
        self,
        bus: Bus,
        worker: str,
        service: str,
        shared: Sequence[str],
        requests: Any,
        handle: Callable[[Any, Message], Awaitable[object]],
    ) -> None:
        self._bus, self._worker, self._service, self._shared, self._handle = bus, worker, service, shared, handle
        self._decoder = msgspec.msgpack.Decoder(requests)
        self._work: dict[str, _Work] = {}
        self._draining = anyio.Event()
        self.endpoint = Endpoint(service, subjects.work(service, shared[0] if shared else worker), service)

    async def serve(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        async with anyio.create_task_group() as group:
            await group.start(self._listen, self._worker, group)
            async with background_tasks() as sharing:
                for scope in self._shared:
                    await sharing.start(self._listen, scope, group)
                group.start_soon(self._forget_results)
                task_status.started()
                await self._draining.wait()

    async def drain(self) -> None:
        self._draining.set()
        while not all(work.done for work in self._work.values()):
            await anyio.sleep(0.02)

    async def _forget_results(self) -> None:
        while True:
            await anyio.sleep(_RESULT_KEPT_SECONDS)
            old = anyio.current_time() - _RESULT_KEPT_SECONDS
            self._work = {i: w for i, w in self._work.items() if not w.done or w.asked_at > old}

    async def _listen(self, scope: str, group: TaskGroup, *, task_status: TaskStatus[None]) -> None:
        async with self._bus.subscribe(subjects.work(self._service, scope), queue=self._service) as messages:
            task_status.started()
            async for message in messages:
                if (reply := self._take(message, group)) is not None:
                    await answer(self._bus, message, msgspec.msgpack.encode(reply))

    def _take(self, message: Message, group: TaskGroup) -> WorkReply | None:
        """The reply, unless that has to wait for the work."""
        try:
            request = msgspec.msgpack.decode(message.data, type=WorkRequest)
            if request.id not in self._work and request.body and not self._draining.is_set():
                body = self._decoder.decode(request.body)
                self._work[request.id] = _Work()
                group.start_soon(self._perform, self._work[request.id], body, message)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            return WorkReply(self._worker, error=Problem("invalid", f"the request is not valid: {error}"))
        if (work := self._work.get(request.id)) is None:
            return WorkReply(self._worker, error=Problem("forgotten", "ask again"))
        loop, asker = asyncio.get_running_loop(), _Asker(message, request.offset)
        work.asked_at = loop.time()
        if work.done:
            return self._progress(work, asker)
        work.held[asker] = loop.call_later(_HOLD_SECONDS, lambda: loop.create_task(self._release(work, asker)))
        return None

    def _progress(self, work: _Work, asker: _Asker) -> WorkReply:
        if not work.done:
            return WorkReply(self._worker)
        part = work.result[asker.offset : asker.offset + limits.MESSAGE_BYTES]
        return WorkReply(self._worker, len(work.result), part, work.error)

    async def _release(self, work: _Work, asker: _Asker) -> None:
        if work.held.pop(asker, None) is not None:
            await answer(self._bus, asker.message, msgspec.msgpack.encode(self._progress(work, asker)))

    async def _perform(self, work: _Work, body: object, message: Message) -> None:
        started = anyio.current_time()
        try:
            work.result = msgspec.msgpack.encode(await self._handle(body, message))
        except Exception as error:
            work.error = problem(error)
        finally:
            for timer in work.held.values():
                timer.cancel()
        self.endpoint.count(started, work.error.code if work.error else None)
        work.done = True
        for asker in list(work.held):
            await self._release(work, asker)


class RpcService(Service):
    """A service whose requests come through one server."""

    _server: Server

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        await self._server.serve(task_status=task_status)

    @property
    def endpoints(self) -> list[Endpoint]:
        return [self._server.endpoint]
