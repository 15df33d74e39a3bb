"""Where a store is, and which part of it each role may use."""

import re
from pathlib import Path

from deadreckon.errors import UsageError
from deadreckon.schemas.work import Credentials, Role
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


def rights(task: str, role: Role) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The prefixes that the role may read, and those that it may write. None may delete."""
    own = task_prefix(task)
    if role == "values":
        return (f"{own}blobs/",), (f"{own}blobs/",)
    return (own,), (f"{own}blobs/", f"{own}packs/") if role == "snapshots" else ()
