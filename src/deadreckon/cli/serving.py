"""What `up`, `serve` and the background process do."""

import logging
import os
import subprocess
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from deadreckon import settings as configuration
from deadreckon.cli import terminal
from deadreckon.errors import Unavailable
from deadreckon.host import nats_server, processes
from deadreckon.host.background import FINGERPRINT_FILE, SHARED_SERVICES, role_lock
from deadreckon.host.home import Home
from deadreckon.host.locks import Lock
from deadreckon.schemas import subjects
from deadreckon.settings import Settings

if TYPE_CHECKING:
    from deadreckon.runtime.context import Context

logger = logging.getLogger(__name__)

_LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
_POLL_SECONDS = 0.2


def _service(name: str, context: "Context", pool: str, tools: Sequence[str]) -> Callable[..., Coroutine[Any, Any, Any]]:
    """Each is imported only by a process that runs it."""
    if name == "control":
        from deadreckon.services.control.service import Control

        return Control(context).run
    if name == "reconciler":
        from deadreckon.services.reconciler.service import Reconciler

        return Reconciler(context).run
    if name == "projector":
        from deadreckon.services.projector.service import Projector

        return Projector(context).run
    if name == "agent":
        from deadreckon.services.agent.service import Agent

        return Agent(context, [subjects.pool_scope(pool)]).run
    if name == "snapshotter":
        from deadreckon.services.snapshotter.service import Snapshotter

        return Snapshotter(context, [context.home.host]).run
    from deadreckon.services.executor.service import Executor

    return Executor(context, pool, tools).run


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


def _host(
    settings: Settings,
    names: Sequence[str],
    locks: dict[str, Lock],
    then: Callable[["Context"], Awaitable[None]],
    *,
    pool: str = "default",
    tools: Sequence[str] = (),
    keeps_alive: bool,
) -> None:
    """Run these services until `then` returns or a signal comes."""
    home = Home(settings.home)
    with ExitStack() as stack:
        # The server starts before the slow imports below, since whoever started us is waiting for it.
        holds_nats = "nats" in locks and locks["nats"].descriptor is not None
        server = stack.enter_context(nats_server.running(home, locks["nats"])) if holds_nats else None
        from deadreckon.cli import session
        from deadreckon.runtime.connection import connect
        from deadreckon.runtime.groups import alongside

        async def take_over_projection(context: "Context") -> None:
            await _take(locks["projector"])
            await _service("projector", context, pool, tools)()

        async def work() -> None:
            async with alongside() as watchers:
                if server is not None:
                    watchers.start_soon(_watch_server, home, server)
                async with (
                    connect(settings, keeps_alive=keeps_alive) as context,
                    context.log.following(),
                    alongside() as group,
                ):
                    if "executor" in names:
                        processes.own_children(context.worker, home.untracked(context.worker))
                    for name in (name for name in names if name != "nats"):
                        if name == "projector" and locks[name].descriptor is None:
                            group.start_soon(take_over_projection, context)
                            continue
                        await group.start(_service(name, context, pool, tools))
                        if name in locks:
                            group.start_soon(_take, locks[name])  # tells others that they need not start one
                    await then(context)

        session.set_up_logging(logging.INFO, _LOG_FORMAT)
        anyio.run(session.until_signalled, work, lambda: None)


def serve(names: Sequence[str], tools: Sequence[str], pool: str, as_json: bool) -> None:
    from deadreckon.cli import setups
    from deadreckon.runtime.log import check_id

    settings = configuration.load(tools=tools)
    home = Home(settings.home)
    check_id(pool)
    terminal.reserve_stdout()
    references = setups.tool_references(settings.tools)
    if "executor" in names:
        setups.check_tools(references, str(configuration.current_directory()))
    if settings.nats_url:
        names = [name for name in names if name != "nats" or len(names) == 1]
    home.prepare()
    locks = {name: role_lock(home, settings, name) for name in names if name in ("nats", *SHARED_SERVICES)}
    for name, lock in locks.items():
        if not lock.acquire():
            time.sleep(0.05)  # a passing look at a lock holds it for a moment
        if lock.descriptor is None and not lock.acquire() and name in ("nats", "projector"):
            terminal.inform(f"This home's {name} is running already; sharing that one.")

    async def announce(context: "Context") -> None:
        from deadreckon.runtime.nats_bus import redacted

        address = redacted(settings.nats_url or nats_server.url(home) or "")
        if as_json:
            terminal.print_json({"serving": names, "pool": pool, "nats": address, "worker": context.worker})
        terminal.inform(f"ready: serving {', '.join(names)} on {address}")
        if not settings.nats_url:
            terminal.inform(f"The address with its credentials is in {home.run / 'nats.url'}")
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
    _host(settings, list(locks), locks, partial(_until_idle, home, settings.idle_seconds), keeps_alive=False)


async def _until_idle(home: Home, seconds: float, _: "Context") -> None:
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
