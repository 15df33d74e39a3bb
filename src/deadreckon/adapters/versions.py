"""The format of what the adapters record in a task."""

from typing import Any

from deadreckon.errors import Refused

VERSION = 1


def checked_version(name: str, record: dict[str, Any]) -> dict[str, Any]:
    if record["version"] != VERSION:
        raise Refused(f"{name!r} has format {record['version']}, and this release reads {VERSION}. Upgrade deadreckon.")
    return record
