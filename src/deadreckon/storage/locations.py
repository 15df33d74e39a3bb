"""Where a store is, and which part of it each role may use."""

import re
from pathlib import Path
from typing import NamedTuple

from deadreckon.errors import UsageError
from deadreckon.schemas.work import Credentials, Role, Shared
from deadreckon.storage.store import FolderStore, Store

# No character that an IAM policy would read as a wildcard or a variable.
_S3 = re.compile(r"s3://([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])((?:/[\w=+-][\w.=+-]*)*)/?", re.ASCII)
PARTS = ("packs", "blobs")


def is_s3(location: str | None) -> bool:
    return location is not None and location.startswith("s3://")


def bucket_and_prefix(location: str) -> tuple[str, str]:
    if (match := _S3.fullmatch(location)) is None:
        raise UsageError(
            f"the store {location!r} is not valid. Write a folder, or s3://bucket/prefix with letters, digits and ._=+-"
        )
    return match[1], f"{match[2][1:]}/" if match[2] else ""


def normalized(location: str | None, home: Path) -> str:
    if location is None:
        return str(home / "store")
    location = location.removeprefix("file://")
    return "s3://{}/{}".format(*bucket_and_prefix(location)).rstrip("/") if "://" in location else location


def open_store(location: str, credentials: Credentials | None = None) -> Store:
    """With no credentials, S3 is reached with the process's own."""
    if not is_s3(location):
        return FolderStore(Path(location))
    from deadreckon.storage.s3 import S3Store  # boto3 is slow to import

    return S3Store(*bucket_and_prefix(location), credentials)


def task_prefix(task: str) -> str:
    return f"tasks/{task}/"


def base_prefix(tree: str, base: str) -> str:
    return f"bases/{tree}/{base}/"


def base_prefixes(shared: Shared | None) -> dict[str, str]:
    """Of all of a task's bases, by their names."""
    return {base.name: base_prefix(shared.tree, base.name) for base in shared.bases} if shared else {}


class Rights(NamedTuple):
    """Prefixes. No role may delete."""

    readable: tuple[str, ...]
    writable: tuple[str, ...]


def rights(task: str, role: Role, shared: Shared | None = None, fills_base: bool = False) -> Rights:
    """One prefix covers a tree's bases, since a session policy must be short. Their keys keep them apart."""
    own = task_prefix(task)
    if role == "values":
        return Rights((f"{own}blobs/",), (f"{own}blobs/",))
    readable = (own, f"bases/{shared.tree}/") if shared else (own,)
    first = (base_prefix(shared.tree, shared.first.name),) if shared and shared.first and fills_base else ()
    return Rights(readable, (f"{own}blobs/", f"{own}packs/", *first) if role == "snapshots" else ())
