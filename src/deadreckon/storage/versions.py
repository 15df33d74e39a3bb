"""Small JSON files that carry their format's version as `v`."""

from pathlib import Path

import msgspec
from msgspec import Struct

from deadreckon.errors import Refused


class _Versioned(Struct, frozen=True):
    v: int


def read(path: Path, version: int) -> bytes:
    """The version is read first and alone, since a later format may have changed all the rest."""
    data = path.read_bytes()
    if (found := msgspec.json.decode(data, type=_Versioned).v) > version:
        raise Refused(f"{path} has format {found}, which is from a later release. Upgrade deadreckon to use it.")
    return data
