"""Time zones, by names that mean the same on every host."""

import difflib
from datetime import tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from deadreckon.errors import UsageError

_REMEDY = "Name one with --tz, such as Europe/Berlin or UTC."


@cache
def _names() -> set[str]:
    return available_timezones() - {"localtime"}


def checked(name: str) -> tzinfo:
    if name not in _names():
        close = difflib.get_close_matches(name[:64].title(), _names(), 1)
        raise UsageError(f"there is no time zone {name[:64]!r}. {f'Did you mean {close[0]}?' if close else _REMEDY}")
    return ZoneInfo(name)


def local_name() -> str:
    from tzlocal import get_localzone_name

    try:
        return get_localzone_name() or "UTC"
    except (LookupError, ValueError) as error:
        raise UsageError(f"this host's time zone has no name. {_REMEDY}") from error
