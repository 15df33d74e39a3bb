"""Keeps the bytes that the embedded server would cut. It drops a block from its first bad byte on, as it starts."""

import json
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from deadreckon.host import nats_accounts
from deadreckon.host.home import Home
from deadreckon.schemas.subjects import STREAM
from deadreckon.storage import files

_COPIES = ".copies"


def kept(home: Home) -> list[Path]:
    return sorted(home.damaged.glob("[!.]*"))


def _blocks(home: Home) -> Path:
    return home.nats / "jetstream" / nats_accounts.LOG / "streams" / STREAM / "msgs"


def _keep_what_was_cut(home: Home) -> None:
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    for copy in (home.damaged / _COPIES).glob("*.blk"):
        block, data = _blocks(home) / copy.name, copy.read_bytes()
        if data and not (block.exists() and block.read_bytes().startswith(data)):
            files.write_file(home.damaged / f"{stamp}-{zlib.crc32(data):08x}-{copy.name}", data)
    shutil.rmtree(home.damaged / _COPIES, ignore_errors=True)
    with suppress(OSError):
        home.damaged.rmdir()


@contextmanager
def guarded(home: Home) -> Iterator[None]:
    """Around the server's start. Each block that differs from what the server last checked is copied meanwhile."""
    record, checked, found = home.run / "nats.blocks", {}, {}
    with suppress(OSError, ValueError):
        checked = json.loads(record.read_bytes())
    with suppress(OSError):  # the server must start on a full disk too
        _keep_what_was_cut(home)  # by a start that was itself cut off
        for block in _blocks(home).glob("*.blk"):
            found[block.name] = zlib.crc32(data := block.read_bytes())
            if found[block.name] != checked.get(block.name):
                files.write_file(home.damaged / _COPIES / block.name, data, durable=False)
    if found != checked:
        # With its index the server checks no block until it is read, and meanwhile counts events that it has not got.
        (_blocks(home) / "index.db").unlink(missing_ok=True)
    yield
    with suppress(OSError):
        _keep_what_was_cut(home)
        files.write_file(record, json.dumps(found).encode(), durable=False)
