"""The frame around a command: settings, a connection, and signals."""

import logging
import shutil
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import anyio

from deadreckon import settings as configuration
from deadreckon.cli import logs
from deadreckon.client import Client
from deadreckon.errors import Refused, Unavailable, UsageError
from deadreckon.host.background import SHARED_SERVICES
from deadreckon.runtime.connection import connect
from deadreckon.runtime.groups import alongside
from deadreckon.runtime.log import Log
from deadreckon.runtime.ports import LogRefused
from deadreckon.schemas import subjects
from deadreckon.settings import Settings

T = TypeVar("T")

OUTAGE_SECONDS = 20.0
RESTORE_FINISHED = b"finished"
_HALF_RESTORED = (
    "a backup is being restored to this server. If that was cut off, run `deadreckon backup restore` again."
)
_FULL_DISK_SECONDS = 5.0
_FULL_DISK_BYTES = 256 * 1024


async def until_signalled(
    work: Callable[[], Awaitable[T]], instead: Callable[[], T], first: Callable[[], Awaitable[None]] | None = None
) -> T:
    """A first Ctrl-C or SIGTERM winds the work up in good order; a second ends the process."""
    results: list[T] = []
    async with alongside() as group:

        async def watch(*, task_status: Any) -> None:
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
                numbers.append(signal.SIGHUP)
            with anyio.open_signal_receiver(*numbers) as received:
                task_status.started()
                await anext(received)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if first is not None:
                await first()
            group.cancel_scope.cancel()

        await group.start(watch)
        results.append(await work())
    return results[0] if results else instead()


async def refuse_half_restored(log: Log) -> None:
    mark = await log.patiently(lambda: log.stream.last(subjects.RESTORE_MARK))
    if mark is not None and mark.data != RESTORE_FINISHED:
        raise Refused(_HALF_RESTORED)


async def end_on_restore(log: Log) -> None:
    await log.restore_begun.wait()
    raise Refused(_HALF_RESTORED)


async def give_up_on_outage(log: Log, home: Path, seconds: float) -> None:
    while True:
        await anyio.sleep(0.25)
        if (trouble := log.trouble) is not None:
            full = home.exists() and shutil.disk_usage(home).free < _FULL_DISK_BYTES
            limit = _FULL_DISK_SECONDS if full or isinstance(trouble.error, LogRefused) else seconds
            if anyio.current_time() - trouble.since > limit:
                raise (
                    Unavailable(f"the disk that holds {home} is full. Make room, and try again.")
                    if full
                    else trouble.error
                )


@asynccontextmanager
async def client(settings: Settings, outage: float = OUTAGE_SECONDS) -> AsyncIterator[Client]:
    async with connect(settings, SHARED_SERVICES) as context, alongside() as group:
        group.start_soon(give_up_on_outage, context.log, settings.home, outage)
        await refuse_half_restored(context.log)
        yield Client(context)


def with_client(
    action: Callable[..., Awaitable[T]], *arguments: object, actor: str | None = None, outage: float = OUTAGE_SECONDS
) -> T:
    settings = configuration.load(actor=actor)
    if actor is not None and settings.token:
        raise UsageError("with a token the actor is the token's. Drop --by.")
    logs.for_a_command(logging.WARNING)

    async def main() -> T:
        async with client(settings, outage) as connected:
            return await action(connected, *arguments)

    return anyio.run(main)
