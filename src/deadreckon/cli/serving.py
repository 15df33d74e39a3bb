"""What `up`, `serve` and the background process do."""

import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from deadreckon.cli import terminal
from deadreckon.config import settings as configuration
from deadreckon.config.settings import Settings
from deadreckon.errors import UsageError
from deadreckon.host import nats_server, sandbox
from deadreckon.host.background import FINGERPRINT_FILE, SHARED_SERVICES, role_lock
from deadreckon.host.home import Home
from deadreckon.host.locks import Lock

if TYPE_CHECKING:
    from deadreckon.cli.hosting import Host

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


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
        from deadreckon.cli.hosting import Host

        Host(settings, names, locks, **terms).run(server, then)


def serve(names: Sequence[str], pool: str, as_json: bool, **flags: object) -> None:
    from deadreckon.cli import setups
    from deadreckon.log.task_log import check_id

    settings = configuration.load(**setups.with_implied(flags))
    home = Home(settings.home)
    check_id(pool)
    if settings.is_outside_client:
        raise UsageError("a token cannot host a service. Give it its own login, in DEADRECKON_NATS_CREDENTIALS.")
    terminal.reserve_stdout()
    references = configuration.anchored_tools(settings.tools)
    if "executor" in names:
        setups.check_pool_tools(references, settings)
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
            terminal.inform(f"This home's {name} is running already; sharing that one.")

    async def announce(host: "Host") -> None:
        from deadreckon.bus.nats_bus import redacted

        address = redacted(settings.nats_url or nats_server.url(home) or "")
        if as_json:
            where = {"nats": address, "worker": host.worker, "monitor": host.monitor}
            terminal.print_json({"serving": names, "pool": pool, **where})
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
    _host(settings, list(locks), locks, partial(_until_idle, home, settings.idle_seconds))


async def _until_idle(home: Home, seconds: float, _: "Host") -> None:
    """Returns holding the users' lock, so that a newcomer waits for our exit and then starts afresh."""
    users, used_at = home.lock("users"), anyio.current_time()
    while (home.run / FINGERPRINT_FILE).exists():  # else we are outdated, or the home was deleted
        if users.acquire():
            if anyio.current_time() - used_at >= seconds:
                return
            users.release()
        else:
            used_at = anyio.current_time()
        await anyio.sleep(min(_POLL_SECONDS, seconds))
