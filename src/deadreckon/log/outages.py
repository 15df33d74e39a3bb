"""When a user's side stops waiting for the log."""

import shutil
from pathlib import Path

import anyio

from deadreckon.bus.ports import LogRefused
from deadreckon.errors import Refused, Unavailable
from deadreckon.log.stream_view import Log
from deadreckon.schemas import subjects

OUTAGE_SECONDS = 20.0
RESTORE_FINISHED = b"finished"
_HALF_RESTORED = (
    "a backup is being restored to this server. If that was cut off, run `deadreckon backup restore` again."
)
_FULL_DISK_SECONDS = 5.0
_FULL_DISK_BYTES = 256 * 1024


async def refuse_half_restored(log: Log) -> None:
    mark = await log.until_answered(lambda: log.stream.last(subjects.RESTORE_MARK))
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
                if full:
                    raise Unavailable(f"the disk that holds {home} is full. Make room, and try again.")
                raise trouble.error
