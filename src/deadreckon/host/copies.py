"""Tells a home from a copy of it. A copy has the original's log and keys, and none of its locks or processes."""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from deadreckon.errors import Damaged
from deadreckon.host import markers
from deadreckon.host.home import Home
from deadreckon.storage import files

_VERSION = 1


class _Place(Struct, frozen=True):
    v: int
    path: str
    identity: str | None
    """Of a folder in the home. A rename keeps it."""
    changed_ns: int
    """The ctime of a file that is never written again. No copy can set it."""


class Copied(Struct, frozen=True):
    v: int
    original: str
    original_identity: str | None
    key_files: frozenset[str]
    """Those that came with the copy, and so belong to tasks that the original has too."""
    store: bytes | None
    """Where the original keeps its objects, if that is known."""
    tasks_held: bool = False


def _place(home: Home) -> _Place:
    changed_ns = (home.path / "version").stat().st_ctime_ns
    return _Place(_VERSION, _printable(home.path), markers.identity(home.hosts), changed_ns)


def _printable(path: Path) -> str:
    """A path need not be UTF-8."""
    return json.dumps(os.path.realpath(path))


def _recorded(home: Home) -> _Place | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(files.read_versioned(home.hosts / "place", _VERSION), type=_Place)
    return None


def _last_path(home: Home, was: _Place | None) -> Path:
    if was is not None:
        return Path(json.loads(was.path))
    with suppress(OSError, ValueError, LookupError):  # all that a home of release 0.1.0 says of where it was
        return Path(json.loads((home.run / "nats.conf").read_bytes())["jetstream"]["store_dir"]).parent
    return home.path


def _is_copy(home: Home, was: _Place | None, now: _Place) -> bool:
    # Either alone can change in place: inode numbers with a new mount, and the ctime with a chown.
    if was is not None and was.identity != now.identity and was.changed_ns != now.changed_ns:
        return True
    with suppress(OSError):  # a file system's snapshot keeps both, but then the original is still where it was
        last = _last_path(home, was)
        is_there = was is None or markers.identity(Home(last).hosts) == was.identity
        is_twin = (last / "host").read_bytes() == (home.path / "host").read_bytes()
        return is_there and is_twin and not last.samefile(home.path)
    return False


def notice(home: Home) -> None:
    """Makes a copy a host of its own, so that it takes none of the original's workers for dead."""
    files.make_folder(home.hosts)
    if _recorded(home) == _place(home):
        return
    with home.lock("place") as lock:
        lock.acquire(wait=True)
        if _is_copy(home, was := _recorded(home), now := _place(home)):
            original, keys = _last_path(home, was), frozenset(path.name for path in home.keys.glob("tasks/*"))
            write(home, Copied(_VERSION, _printable(original), markers.identity(original), keys, _noted_store(home)))
            for name in ("nats.url", "nats.port"):
                (home.run / name).unlink(missing_ok=True)
            files.write_file(home.path / "host", secrets.token_hex(16).encode())
        files.write_file(home.hosts / "place", msgspec.json.encode(now))


def _noted_store(home: Home) -> bytes | None:
    with suppress(FileNotFoundError):
        return (home.hosts / "store").read_bytes()
    return None


def note_store(home: Home, location: bytes) -> None:
    """So that a copy of this home can tell whether it was given a store of its own."""
    if _noted_store(home) != location:
        files.write_file(home.hosts / "store", location)


def write(home: Home, copied: Copied) -> None:
    files.write_file(home.copied, msgspec.json.encode(copied))


def read(home: Home) -> Copied | None:
    """None unless the home is a copy."""
    try:
        return msgspec.json.decode(files.read_versioned(home.copied, _VERSION), type=Copied)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise Damaged(f"{home.copied} is damaged ({error}). Copy the home again.") from error


def original_in_sight(home: Home, copied: Copied) -> Path | None:
    """The original, if it is still where it was. Out of sight, it may have moved or be on another machine."""
    original = Path(json.loads(copied.original))
    with suppress(OSError):
        if not original.samefile(home.path) and markers.identity(original) == copied.original_identity:
            return original
    return None
