"""The process that sends the spans of commands. It has their OTEL_* variables, which the home's services may lack."""

from functools import partial

import anyio

from deadreckon.concurrency import loops
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.otel import Otel
from deadreckon.config.settings import Settings
from deadreckon.host import log_output, trace_requests
from deadreckon.host.locks import Lock
from deadreckon.runtime.connection import connect
from deadreckon.services.tracer.service import Tracer

_POLL_SECONDS = 0.1
# A pool takes a task up, and the reconciler notices a death, well within this.
_LINGER_SECONDS = 3.0
# For a collector that is down. The next command with these variables sends what is left.
_PATIENCE_SECONDS = 30.0


def run(settings: Settings, lock: Lock) -> None:
    log_output.for_services(settings.log_format, service="tracer")
    loops.run(loops.until_signalled, partial(_work, settings, Otel(), lock), lambda: None)


async def _work(settings: Settings, otel: Otel, lock: Lock) -> None:
    async with connect(settings, keeps_alive=False) as context, background_tasks() as group:
        tracer, used_at = Tracer(context, otel), anyio.current_time()
        group.start_soon(tracer.keep_sending)
        known = set(trace_requests.read(settings, otel))
        while settings.home.exists():
            with anyio.move_on_after(1):
                await tracer.note_endings()
            requests, now = set(trace_requests.read(settings, otel)), anyio.current_time()
            is_asked = requests - known or any(trace_requests.is_live(settings, path) for path in requests)
            if is_asked or (tracer.expects_more and context.bus.connected):
                used_at = now
            known = requests
            is_sent = tracer.sent_up_to > used_at + min(_LINGER_SECONDS, settings.idle_seconds)
            if is_sent or now > max(used_at, tracer.moved_at) + _PATIENCE_SECONDS:
                tracer.forget_if_done()
                lock.release()
                # A command that came just now has found the lock held, and so has started no tracer.
                if not set(trace_requests.read(settings, otel)) - known or not lock.acquire():
                    return
            await anyio.sleep(_POLL_SECONDS)
