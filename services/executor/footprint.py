"""Notes when a `workspace` attempt ran, so that a recovery can tell its changes from a person's."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import msgspec

from deadreckon.projections.workspace import Footprint
from deadreckon.runtime.groups import alongside
from deadreckon.storage import files

_BEAT_SECONDS = 0.05
_SLACK_NS = 100_000_000


@asynccontextmanager
async def leaving_footprint(stem: Path, paths: tuple[bytes, ...] | None) -> AsyncIterator[None]:
    """The file's time stops with the process. If it cannot be written, a recovery asks a person."""
    path = Path(f"{stem}.footprint")

    async def beat() -> None:
        while True:
            await anyio.sleep(_BEAT_SECONDS)
            with suppress(OSError):
                os.utime(path)

    with suppress(OSError):
        files.make_folder(path.parent)
        with open(path, "wb") as file:
            file.write(msgspec.msgpack.encode((os.fstat(file.fileno()).st_mtime_ns, paths)))
    async with alongside() as group:
        group.start_soon(beat)
        yield


def read_footprint(stem: Path) -> Footprint | None:
    path = Path(f"{stem}.footprint")
    try:
        started_ns, paths = msgspec.msgpack.decode(path.read_bytes(), type=tuple[int, tuple[bytes, ...] | None])
        return Footprint(started_ns, path.stat().st_mtime_ns + _SLACK_NS, paths)
    except (OSError, msgspec.DecodeError):
        return None
