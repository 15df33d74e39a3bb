"""Connects a process to the real world, starting in the background what its home lacks."""

import logging
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress

import anyio
from anyio.abc import TaskStatus

from deadreckon.bus import logins, syncing
from deadreckon.bus.nats_bus import NatsBus, check_url
from deadreckon.bus.ports import NoResponders
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.otel import Otel
from deadreckon.config.settings import Settings
from deadreckon.errors import Unavailable
from deadreckon.host import nats_server, trace_requests
from deadreckon.host.background import Background, role_lock
from deadreckon.host.home import Home
from deadreckon.log import marks
from deadreckon.log.jetstream import JetStream
from deadreckon.log.masking import Mask
from deadreckon.log.saved_folds import SavedFolds
from deadreckon.log.stream_view import Log
from deadreckon.runtime.context import Context
from deadreckon.runtime.machine import RealMachine
from deadreckon.schemas import subjects
from deadreckon.storage import locations

logger = logging.getLogger(__name__)

_KEEP_UP_SECONDS = 1.0
# An embedded server that we find may be one that is just dying; its successor is worth waiting for.
_SUCCESSOR_SECONDS = 10.0
_READERS = ("snapshotter", "projector")


async def _missing(bus: NatsBus, home: Home, settings: Settings, services: Sequence[str]) -> list[str]:
    """On someone else's server we start services only if no control is there: a deployment has its own keys."""
    missing = []
    for service in services:
        with suppress(Unavailable):
            try:
                await bus.request(subjects.work(service), b"", 2)
            except NoResponders:
                missing.append(service)
    return missing if "control" in missing or role_lock(home, settings, "control").is_held() else []


def _has_own_services(home: Home, settings: Settings, services: Sequence[str], roles: Sequence[str]) -> bool:
    """Otherwise the deployment is someone else's, and so is the choice to trace it."""
    return "control" in roles or ("control" in services and role_lock(home, settings, "control").is_held())


@asynccontextmanager
async def connect(
    settings: Settings,
    services: Sequence[str] = (),
    *,
    keeps_alive: bool = True,
    user: str | None = None,
    worker: str | None = None,
    patience: float = 0.0,
) -> AsyncIterator[Context]:
    """`services` are kept running in the background for as long as this lasts.

    `user` picks a service's own login, and `worker` is this process's id if it has one already.
    """
    home, mask, login = Home(settings.home), Mask.of(settings, os.environ), logins.login(settings, user)
    locations.normalized(settings.store, home.path)  # refuses one that is not valid
    if settings.nats_url:
        check_url(settings.nats_url)
    home.prepare()
    with ExitStack() as stack:
        keeps_alive = keeps_alive and not settings.is_outside_client and user is None
        background = stack.enter_context(closing(Background(home, settings))) if keeps_alive else None
        roles = [] if settings.nats_url else ["nats", *services]

        async def locate() -> str:
            with anyio.move_on_after(nats_server.START_SECONDS):
                while True:
                    if background is not None:
                        background.ensure(roles)
                    if url := settings.nats_url or nats_server.url(home):
                        return url
                    await anyio.sleep(0.01)
            raise Unavailable(f"the embedded NATS server did not start. See {home.logs}.")

        async def keep_up() -> None:
            while background is not None:
                await anyio.sleep(_KEEP_UP_SECONDS)
                with suppress(Unavailable, OSError):
                    background.ensure(roles)

        bus = NatsBus(locate, login)
        appends = not settings.is_outside_client and user not in _READERS
        stream = JetStream(bus, marks.Marks(marks.folder_for(settings)) if appends else None)
        try:
            await _first_contact(bus, stream, settings, user, patience if settings.nats_url else _SUCCESSOR_SECONDS)
            if settings.nats_url and background is not None:
                roles += await _missing(bus, home, settings, services)
                background.ensure(roles)
            machine, worker = RealMachine(), worker or home.enlist(secrets.token_hex(6))[0]
            log = Log(stream, bus, machine, mask, SavedFolds(home))
            async with background_tasks() as group:
                group.start_soon(bus.stay_connected)
                group.start_soon(keep_up)
                group.start_soon(_keep_requiring_sync, bus, settings, user)
                if background and _has_own_services(home, settings, services, roles) and not (otel := Otel()).why_off():
                    await group.start(_keep_traced, settings, background, otel, log, worker)
                yield Context(settings, home, worker, bus, log, locations.open_store, machine)
        finally:
            await bus.close()


async def _keep_traced(
    settings: Settings, background: Background, otel: Otel, log: Log, worker: str, *, task_status: TaskStatus[None]
) -> None:
    last = await log.stream.last(None)
    with ExitStack() as stack:
        try:
            request = trace_requests.Request(last.seq if last else 0, worker)
            stack.enter_context(trace_requests.asking(settings, otel, request))
            background.ensure_tracer(trace_requests.role(otel), otel.variables)
        except OSError as error:
            logger.warning("no traces are sent: %s", error)
        task_status.started()
        while True:
            await anyio.sleep(_KEEP_UP_SECONDS)
            with suppress(OSError):
                background.ensure_tracer(trace_requests.role(otel), otel.variables)


async def _require_sync(bus: NatsBus, settings: Settings, user: str | None) -> None:
    """A token, and a fleet's services other than control, may not ask. Control does so for them."""
    if settings.nats_url and not settings.is_outside_client and user in (None, "control"):
        await syncing.require(bus, stated=settings.nats_sync_always)


async def _keep_requiring_sync(bus: NatsBus, settings: Settings, user: str | None) -> None:
    checked = bus.reconnections
    while settings.nats_url:
        await anyio.sleep(_KEEP_UP_SECONDS)
        if checked != (now := bus.reconnections):
            with suppress(Unavailable):
                await _require_sync(bus, settings, user)
                checked = now


async def _first_contact(
    bus: NatsBus, stream: JetStream, settings: Settings, user: str | None, patience: float
) -> None:
    deadline, said = anyio.current_time() + patience, ""
    while True:
        try:
            await bus.connect()
            await stream.prepare(settings.replicas)
            return await _require_sync(bus, settings, user)
        except Unavailable as error:
            if anyio.current_time() >= deadline:
                raise
            if settings.nats_url and said != (said := str(error)):
                logger.info("%s Trying again.", error)
            await bus.close()
            await anyio.sleep(0.25 if settings.nats_url else 0.05)
