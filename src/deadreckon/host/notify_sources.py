"""Where a home's `[notify]` settings come from.

Any command may start the background process, from any folder. What is owed must go out all the same, so the home
remembers each settings file that had URLs, and control reads those files itself.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from deadreckon.config import notify
from deadreckon.config.notify import Notify
from deadreckon.config.settings import Settings, read_file
from deadreckon.errors import UsageError
from deadreckon.host.home import Home
from deadreckon.storage import files

_ENVIRONMENT = "environment"


class _Record(Struct):
    file: bytes | None
    notify: Notify
    """As it was last checked. It stands in for a file that is half edited."""


class Source(NamedTuple):
    notify: Notify
    since: float


def remember(home: Home, settings: Settings) -> None:
    """Raises for a URL that cannot work."""
    if "notify" not in settings.given:
        return
    for url in settings.notify.urls:
        notify.require_extra(url)
    file = None if "notify" in settings.overridden or settings.config is None else os.fsencode(settings.config)
    path = home.notify / (hashlib.sha256(file).hexdigest()[:24] if file else _ENVIRONMENT)
    record = msgspec.json.encode(_Record(file, settings.notify))
    with suppress(FileNotFoundError):
        if path.read_bytes() == record:
            return
    notify.check_services(settings.notify)
    files.write_file(path, record)


def forget_environment(home: Home) -> None:
    """Nobody can take a variable back, so it counts only until nothing is owed."""
    (home.notify / _ENVIRONMENT).unlink(missing_ok=True)


def _source(path: Path) -> Source:
    record, since = msgspec.json.decode(path.read_bytes(), type=_Record), path.stat().st_mtime
    if record.file is None:
        return Source(record.notify, since)
    file = Path(os.fsdecode(record.file))
    try:
        return Source(read_file(file).get("notify", Notify()), max(since, file.stat().st_mtime))
    except UsageError:
        return Source(record.notify if os.path.lexists(file) else Notify(), since)


def current(home: Home) -> list[Source]:
    found = []
    for path in sorted(home.notify.glob("[!.]*")):
        with suppress(OSError, msgspec.DecodeError):
            found.append(_source(path))
    return found
