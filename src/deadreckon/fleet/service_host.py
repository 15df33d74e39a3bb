"""Runs services in this process, until it is told to stop."""

import logging
import os
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
from anyio.abc import TaskGroup

from deadreckon.bus import logins
from deadreckon.bus.ports import Stream
from deadreckon.bus.service import Service
from deadreckon.concurrency import loops
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.otel import Otel
from deadreckon.config.settings import Settings
from deadreckon.errors import Unavailable
from deadreckon.host import log_output, notify_sources, processes, trace_requests
from deadreckon.host.background import role_lock
from deadreckon.host.home import Home
from deadreckon.host.locks import Lock
from deadreckon.host.nats_accounts import JANITOR
from deadreckon.log import outages
from deadreckon.log.stream_view import Log
from deadreckon.runtime import discovery, survey
from deadreckon.runtime.connection import connect
from deadreckon.runtime.context import Context
from deadreckon.schemas import subjects

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
# A cluster that starts with us needs a while to elect a leader, and control to make the stream.
_FIRST_CONTACT_SECONDS = 120.0


async def _take(lock: Lock) -> None:
    while lock.descriptor is None and not lock.acquire():
        await anyio.sleep(_POLL_SECONDS)


async def _watch_server(home: Home, server: "subprocess.Popen[bytes]") -> None:
    with open(home.logs / "nats.log", "rb") as log:
        while server.poll() is None:
            # After a full disk it stores nothing more until it is restarted, which whoever needs it then does.
            if b"critical write error" in log.read().lower():
                raise Unavailable(f"the NATS server cannot write to {home.nats}. Make room on that disk.")
            await anyio.sleep(_POLL_SECONDS)
    raise Unavailable(f"the NATS server ended with status {server.returncode}. See {home.logs / 'nats.log'}.")


@dataclass
class Host:
    settings: Settings
    names: Sequence[str]
    locks: dict[str, Lock]
    pool: str = "default"
    tools: Sequence[str] = ()
    keeps_alive: bool = False
    worker: str | None = None
    monitor: str | None = None
    """The URL of /healthz and /metrics."""
    _hosted: dict[str, tuple[Context, Service]] = field(default_factory=dict)
    _janitors_stream: Stream | None = None
    _tracer: Service | None = None

    def run(self, server: "subprocess.Popen[bytes] | None", then: Callable[["Host"], Awaitable[None]]) -> None:
        """Until `then` returns or a signal comes."""
        log_output.for_services(self.settings.log_format, service=",".join(self.names))
        loops.run(loops.until_signalled, partial(self._work, server, then), lambda: None, self._drain)

    async def _work(self, server: "subprocess.Popen[bytes] | None", then: Callable[["Host"], Awaitable[None]]) -> None:
        home = Home(self.settings.home)
        async with background_tasks() as watchers, AsyncExitStack() as stack:
            if server is not None:
                watchers.start_soon(_watch_server, home, server)
            contexts = await self._connect(stack)
            assert self.worker is not None
            log_output.for_services(self.settings.log_format, service=",".join(self.names), worker=self.worker)
            if "executor" in contexts:
                processes.own_children(self.worker, home)
            async with background_tasks() as group:
                if "projector" in contexts:
                    await self._trace(contexts["projector"], group)
                surveyed: set[Log] = set()
                for name, context in contexts.items():
                    if context.log not in surveyed:
                        surveyed.add(context.log)
                        await survey.begin(context, group)
                    group.start_soon(outages.end_on_restore, context.log)
                    if name == "projector" and self.locks[name].descriptor is None:
                        group.start_soon(self._start, name, context, group)  # once the home's other one has gone
                    else:
                        await self._start(name, context, group)
                async with AsyncExitStack() as monitoring:
                    if self.settings.listen:
                        from deadreckon.fleet.monitoring import app
                        from deadreckon.host import web_server

                        serving = web_server.serving(app(self._hosted), web_server.listen(self.settings.listen))
                        self.monitor = await monitoring.enter_async_context(serving)
                    await then(self)

    async def _connect(self, stack: AsyncExitStack) -> dict[str, Context]:
        connecting = partial(connect, self.settings, keeps_alive=self.keeps_alive, patience=_FIRST_CONTACT_SECONDS)

        async def connected(user: str | None) -> Context:
            context = await stack.enter_async_context(connecting(user=user, worker=self.worker))
            self.worker = context.worker
            if user != JANITOR:
                await stack.enter_async_context(context.log.following())
            return context

        names = [name for name in self.names if name != "nats"]
        if not logins.has_user_for_each_service(self.settings):
            return dict.fromkeys(names, await connected(None))
        if "control" in names:
            self._janitors_stream = (await connected(JANITOR)).log.stream
        return {name: await connected(name) for name in names}

    async def _trace(self, context: Context, group: TaskGroup) -> None:
        """A projector that a user started traces every task, if its variables say so."""
        otel = Otel(os.environ if self.keeps_alive else {})
        with suppress(OSError):
            trace_requests.close_for_everything(self.settings, otel, context.log.heard)
        if otel.variables:
            from deadreckon.services.tracer.service import Tracer

            self._tracer = tracer = Tracer(context, otel)
            await group.start(tracer.run)
            await group.start(discovery.answer_for, context, "tracer", tracer)

    async def _start(self, name: str, context: Context, group: TaskGroup) -> None:
        if name == "projector":
            await _take(self.locks[name])
        service = self._service(name, context)
        await group.start(service.run)
        await group.start(discovery.answer_for, context, name, service)
        self._hosted[name] = context, service
        if name in self.locks:
            group.start_soon(_take, self.locks[name])  # tells others that they need not start one

    def _service(self, name: str, context: Context) -> Service:
        """Each is imported only by a process that runs it."""
        if name == "control":
            from deadreckon.services.control.service import Control

            return Control(context, self._janitors_stream, partial(notify_sources.current, context.home))
        if name == "reconciler":
            from deadreckon.services.reconciler.service import Reconciler

            return Reconciler(context)
        if name == "projector":
            from deadreckon.services.projector.service import Projector

            return Projector(context)
        if name == "agent":
            from deadreckon.services.agent.service import Agent

            return Agent(context, [subjects.pool_scope(self.pool)])
        if name == "snapshotter":
            from deadreckon.services.snapshotter.service import Snapshotter

            return Snapshotter(context, [context.home.host])
        from deadreckon.client.hosting import ProgramHost
        from deadreckon.services.executor.service import Executor

        return Executor(context, self.pool, self.tools, run_program=ProgramHost())

    async def has_more_to_do(self) -> bool:
        """Control may be in another process, and need our NATS server."""
        if "control" not in self._hosted:
            return role_lock(Home(self.settings.home), self.settings, "control").is_held()
        return await self._hosted["control"][1].has_more_to_do()

    async def _drain(self) -> None:
        """The executor first, since what it has in flight needs the others."""
        draining = [self._hosted[name][1] for name in ("executor", "agent") if name in self._hosted]
        if draining:
            logger.info("draining for up to %g s; a second signal ends it now", self.settings.drain_seconds)
        with anyio.move_on_after(self.settings.drain_seconds):
            for service in draining:
                await service.drain()
        if self._tracer is not None:
            await self._tracer.drain()
