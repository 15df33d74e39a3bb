"""Follows the stream, and sends the spans that processes with our OTEL_* variables have asked for.

The stream is the queue: our place in it moves only once the collector has taken what came before.
"""

import logging
import math
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import msgspec
from anyio.abc import TaskStatus
from msgspec import Struct, field

from deadreckon.bus.roster import Roster
from deadreckon.bus.service import Service
from deadreckon.concurrency.backoff import Backoff
from deadreckon.config.otel import Otel
from deadreckon.host import trace_requests
from deadreckon.host.background import role_lock
from deadreckon.host.trace_requests import Request
from deadreckon.projections.views.spans import Span
from deadreckon.runtime.context import Context
from deadreckon.schemas.work import Presence
from deadreckon.services.tracer.reading import SpanReader
from deadreckon.storage import files

if TYPE_CHECKING:
    from deadreckon.services.tracer.otlp import Sender

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_DRAIN_SECONDS = 5.0
_BATCH_SPANS = 512


class Progress(Struct):
    seq: int
    followed: set[str] = field(default_factory=set)


class Tracer(Service):
    """One at a time may work for a home and a set of variables."""

    def __init__(self, context: Context, otel: Otel) -> None:
        self._context, self._otel = context, otel
        self._file = trace_requests.progress_file(context.settings, otel)
        self._sender: Sender | None = None
        self._reader: SpanReader | None = None
        self._seq = 0
        self._batch = _BATCH_SPANS
        self._why_off, self._trouble = otel.why_off(), ""
        self._roster = Roster(context.bus, partial(Presence, context.worker, trace_requests.role(otel)))
        self._shared_after = 0
        """Another tracer that has just come knows nothing of what was stored before."""
        self.moved_at = anyio.current_time()
        """When the collector last took spans."""
        self.sent_up_to = -math.inf
        """The spans of all that was stored before this moment are out."""

    def describe(self) -> dict[str, str]:
        return {"why_off": self._why_off or "", "trouble": self._trouble, "destination": self._otel.destination}

    @property
    def expects_more(self) -> bool:
        return self._reader is not None and self._reader.expects_more

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """Beside a projector, for every task."""
        context, settings = self._context, self._context.settings
        if self._why_off is not None:
            logger.info("no traces are sent: %s", self._why_off)
            task_status.started()
            return
        self._roster.on_change = self._note_peer
        async with AsyncExitStack() as stack:
            request = Request(context.log.heard, context.worker, everything=True)
            stack.enter_context(trace_requests.asking(settings, self._otel, request))
            task_status.started()
            lock = stack.enter_context(role_lock(context.home, settings, trace_requests.role(self._otel)))
            while not lock.acquire():
                await anyio.sleep(_POLL_SECONDS)
            await stack.enter_async_context(self._roster.attending())
            await self.keep_sending()

    async def drain(self) -> None:
        asked_at = anyio.current_time()
        with anyio.move_on_after(_DRAIN_SECONDS):
            while self._reader is not None and not self._trouble and self.sent_up_to < asked_at:
                await anyio.sleep(_POLL_SECONDS / 5)

    def _note_peer(self, other: Presence) -> None:
        if other.service == trace_requests.role(self._otel):
            self._shared_after = self._context.log.heard

    async def keep_sending(self) -> None:
        backoff = Backoff(1.0, 30.0)
        while True:
            try:
                began = anyio.current_time()
                await self._catch_up()
                self.sent_up_to = began
                backoff.reset()
                await anyio.sleep(_POLL_SECONDS)
            except Exception as error:  # its trouble must stop no other service
                self._complain(f"{type(error).__name__}: {error}")
                self._reader = None  # it is ahead of what was sent
                await backoff.sleep()

    def _complain(self, trouble: str) -> None:
        if trouble != self._trouble:
            logger.warning("traces are behind: %s", trouble)
        self._trouble = trouble

    async def note_endings(self) -> dict[Path, Request]:
        """Ends the requests of the processes that have gone, so that what others do later is not taken for theirs."""
        settings = self._context.settings
        requests = trace_requests.read(settings, self._otel)
        is_served = any(each.everything and trace_requests.is_live(settings, path) for path, each in requests.items())
        gone = [
            path
            for path, each in requests.items()
            if each.until is None and (is_served or not each.everything) and not trace_requests.is_live(settings, path)
        ]
        if not gone:
            return requests
        until = await self._last_seq()
        for path in gone:
            trace_requests.close(path, requests[path], until)
        return trace_requests.read(settings, self._otel)

    async def _last_seq(self) -> int:
        log = self._context.log
        last = await log.until_answered(lambda: log.stream.last(None))
        return last.seq if last else 0

    async def _catch_up(self) -> None:
        context = self._context
        await self.note_endings()
        last = await self._last_seq()
        # Read after that, so that none is missed which covers an event up to there.
        requests = trace_requests.read(context.settings, self._otel)
        reader = self._reader = self._reader or self._load()
        if self._seq > last:  # the stream has lost its end
            self._seq, reader = last, SpanReader(context.log, reader.followed)
            self._reader = reader
        if not reader.followed:
            self._seq = max(self._seq, min([last, *(each.after for each in requests.values())]))
        async for page in context.log.history(None, self._seq):
            spans: list[Span] = []
            page, asked = [each for each in page if each.seq <= last], [*requests.values()]
            for stored in page:
                ended = await reader.spans_of(stored, asked)
                spans += ended if stored.seq <= self._shared_after or self._roster.is_ours(stored.task) else []
                await anyio.lowlevel.checkpoint()
            if not page:
                break
            await self._send(spans, reader)
            self._seq = page[-1].seq
            files.write_file(self._file, msgspec.json.encode(Progress(self._seq, reader.followed)), durable=False)
        self._trouble = ""
        for path, request in requests.items():
            if request.until is not None:
                trace_requests.remove(context.settings, path)

    def _load(self) -> SpanReader:
        progress = Progress(0)
        with suppress(FileNotFoundError, msgspec.DecodeError):
            progress = msgspec.json.decode(self._file.read_bytes(), type=Progress)
        self._seq = progress.seq
        return SpanReader(self._context.log, progress.followed)

    async def _send(self, spans: list[Span], reader: SpanReader) -> None:
        in_thread, backoff = self._context.machine.in_thread, Backoff(0.25, 10.0)
        while spans:
            sender = self._sender = self._sender or await in_thread(partial(open_sender, self._otel))
            batch = spans[: self._batch]
            if await in_thread(partial(sender.send, batch)):
                spans, self._batch = spans[len(batch) :], min(2 * self._batch, _BATCH_SPANS)
                self.moved_at = anyio.current_time()
                backoff.reset()
            else:
                self._batch = max(1, len(batch) // 2)  # the exporter does not say whether it was too large
                self._complain(not_taken(self._otel))
                await backoff.sleep()
                spans = await reader.unerased(spans)

    def forget_if_done(self) -> None:
        if self._reader and not self._reader.followed and not trace_requests.read(self._context.settings, self._otel):
            self._file.unlink(missing_ok=True)


def not_taken(otel: Otel) -> str:
    return f"the collector at {otel.destination} does not take spans. They wait in the log until it does."


def open_sender(otel: Otel, timeout: float | None = None) -> "Sender":
    from deadreckon.services.tracer.otlp import Sender  # imports the SDK

    return Sender(otel, timeout)
