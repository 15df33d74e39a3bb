"""What one URL has been sent. It is kept beside the keys, which all controls share, and holds only ids and times.

What is owed comes from the log. So the loss of these files repeats something, and loses nothing.
"""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec import Struct

from deadreckon.host.home import Home
from deadreckon.host.locks import Lock
from deadreckon.storage import files

T = TypeVar("T")

# An item may leave the inbox for a while, and be back as it was.
_KEPT_SECONDS = 86_400


class Receipt(Struct, frozen=True):
    at: float
    """Of the first delivery."""
    reminders: int = 0


class Beginning(Struct, frozen=True):
    at: float
    backlog: frozenset[str]
    """The items that were in the inbox then."""
    used_at: float


class Outage(Struct, frozen=True):
    since: float
    reason: str


class Receipts:
    def __init__(self, home: Home, url: str) -> None:
        self._folder = home.keys / "notified" / hashlib.sha256(url.encode()).hexdigest()[:24]

    def lock(self) -> Lock:
        return Lock(self._folder / ".lock")

    def read(self, name: str, kind: type[T]) -> T | None:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode((self._folder / name).read_bytes(), type=kind)
        return None

    def write(self, name: str, record: Receipt | Beginning | Outage) -> None:
        files.write_file(self._folder / name, msgspec.json.encode(record))

    def remove(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def sweep(self, open_ids: Collection[str], now: float) -> None:
        for name in [path.name for path in self._folder.glob("msg_*") if path.name not in open_ids]:
            if (receipt := self.read(name, Receipt)) is None or now - receipt.at > _KEPT_SECONDS:
                self.remove(name)
