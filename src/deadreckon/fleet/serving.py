"""Starts services in this process: those that a user names, or those that a home lacks."""

import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from deadreckon.config import settings as configuration
from deadreckon.config.otel import Otel
from deadreckon.config.settings import Settings
from deadreckon.errors import UsageError
from deadreckon.host import nats_server, notify_sources, sandbox, trace_requests
from deadreckon.host.background import FINGERPRINT_FILE, SHARED_SERVICES, role_lock
from deadreckon.host.home import Home
from deadreckon.host.locks import Lock

if TYPE_CHECKING:
    from deadreckon.client.control import Notify
    from deadreckon.fleet.service_host import Host

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_ASK_AGAIN_SECONDS = 2.0


def _host(
    settings: Settings,
    names: Sequence[str],
    locks: dict[str, Lock],
    then: Callable[["Host"], Awaitable[None]],
    **terms: Any,
) -> None:
    with ExitStack() as stack:
        # The server starts before the slow import below, since whoever started us is waiting for it.
        holds_nats = "nats" in locks and locks["nats"].descriptor is not None
        server = stack.enter_context(nats_server.running(Home(settings.home), locks["nats"])) if holds_nats else None
        from deadreckon.fleet.service_host import Host

        Host(settings, names, locks, **terms).run(server, then)


def serve(
    settings: Settings, names: Sequence[str], pool: str, notify: "Notify", on_ready: Callable[[object], None]
) -> None:
    """`on_ready` gets what is served and where, as JSON."""
    from deadreckon.client.setups import hint_at_contracts
    from deadreckon.log.task_log import check_id
    from deadreckon.services.executor import loading, mcp_tools

    home = Home(settings.home)
    check_id(pool)
    if settings.is_outside_client:
        raise UsageError("a token cannot host a service. Give it its own login, in DEADRECKON_NATS_CREDENTIALS.")
    references = configuration.anchored_tools(settings.tools)
    if "executor" in names:
        tools = loading.load_tools(references, str(configuration.current_directory()))
        hint_at_contracts(mcp_tools.tried(tools, settings.mcp), notify)
        if settings.sandbox:
            sandbox.find()
    if settings.nats_url:
        names = [name for name in names if name != "nats" or len(names) == 1]
    home.prepare()
    locks = {name: role_lock(home, settings, name) for name in names if name in ("nats", *SHARED_SERVICES)}
    for name, lock in locks.items():
        if not lock.acquire():
            time.sleep(0.05)  # a passing look at a lock holds it for a moment
        if lock.descriptor is None and not lock.acquire() and name in ("nats", "projector"):
            notify(f"This home's {name} is running already; sharing that one.")

    async def announce(host: "Host") -> None:
        from deadreckon.bus.nats_bus import redacted

        address = redacted(settings.nats_url or nats_server.url(home) or "")
        on_ready({"serving": names, "pool": pool, "nats": address, "worker": host.worker, "monitor": host.monitor})
        if "executor" in names:
            logger.info(sandbox.notice(settings.sandbox_terms))
        if host.monitor is not None:
            logger.info("health and metrics are at %s/healthz and /metrics", host.monitor)
        if not settings.nats_url:
            logger.info("the address with its credentials is in %s", home.run / "nats.url")
        logger.info("ready: serving %s on %s", ", ".join(names), address)
        await anyio.sleep_forever()

    _host(settings, names, locks, announce, pool=pool, tools=references, keeps_alive=True)


def background(descriptors: dict[str, int]) -> None:
    os.chdir("/")  # the folder that we were started in may be a workspace
    settings = configuration.load()
    home = Home(settings.home)
    locks = {role: role_lock(home, settings, role) for role in descriptors}
    for role, lock in locks.items():
        lock.descriptor = descriptors[role]
        os.set_inheritable(lock.descriptor, False)
    if (tracer := locks.get(trace_requests.role(Otel()))) is not None:
        from deadreckon.fleet import tracing

        return tracing.run(settings, tracer)
    return _host(settings, list(locks), locks, partial(_until_idle, home, settings.idle_seconds))


def _has_tracer(home: Home) -> bool:
    """A tracer is no user, so it does not keep outdated services from making way."""
    with home.lock("tracers") as tracers:
        return tracers.path.exists() and not tracers.acquire()


async def _until_idle(home: Home, seconds: float, host: "Host") -> None:
    """Returns holding the users' lock, so that a newcomer waits for our exit and then starts afresh."""
    users, used_at = home.lock("users"), anyio.current_time()
    while (home.run / FINGERPRINT_FILE).exists():  # else we are outdated, or the home was deleted
        if users.acquire():
            if anyio.current_time() - used_at >= seconds and not _has_tracer(home):
                if not await host.has_more_to_do():
                    notify_sources.forget_environment(home)
                    return
                used_at = anyio.current_time() - seconds + _ASK_AGAIN_SECONDS
            users.release()
        else:
            used_at = anyio.current_time()
        await anyio.sleep(min(_POLL_SECONDS, seconds))
