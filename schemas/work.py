"""Requests between services, in MessagePack. They are no public interface."""

from typing import Literal

from msgspec import Raw

from deadreckon.schemas.commands import Problem
from deadreckon.schemas.values import Name, Snapshot, Value


class WorkRequest(Value, frozen=True):
    """Starts a piece of work, or with no body asks after it."""

    id: str
    body: Raw = Raw()
    offset: int = 0
    v: Literal[1] = 1


class WorkReply(Value, frozen=True):
    worker: str
    total: int | None = None
    """The size of the whole result; None while the work goes on."""
    part: bytes = b""
    error: Problem | None = None


class GrantAccess(Value, frozen=True, tag="grant_access"):
    task: Name


class Access(Value, frozen=True):
    key: bytes


class TakeTurn(Value, frozen=True, tag="take_turn"):
    task: Name
    turn: int
    seq: int
    """The agent must have read the stream this far."""


class Review(Value, frozen=True, tag="review"):
    """Asks the reconciler to bring a task up to date now."""

    task: Name


class Query(Value, frozen=True, tag="query"):
    sql: str


class Rows(Value, frozen=True):
    columns: tuple[str, ...]
    json: bytes
    """A JSON list with one list of values a row."""


class FolderRequest(Value, frozen=True):
    task: Name
    path: str
    epoch: int
    exclude: tuple[str, ...]


class Inspect(FolderRequest, frozen=True, tag="inspect"):
    committed: str


class Seed(FolderRequest, frozen=True, tag="seed"):
    source: str


class Checkpoint(FolderRequest, frozen=True, tag="checkpoint"):
    parent: str | None = None
    only: tuple[bytes, ...] | None = None
    """The only paths that changed since `parent`, if that is known."""
    adopt: bool = False


class Save(FolderRequest, frozen=True, tag="save"):
    """A snapshot with nothing excluded, of a folder that is about to be replaced."""


class Restore(FolderRequest, frozen=True, tag="restore"):
    target: str
    saved: str | None


SnapshotterRequest = Inspect | Seed | Checkpoint | Save | Restore


class Change(Value, frozen=True):
    path: bytes
    kind: Literal["added", "changed", "removed"]
    at_ns: int = 0


class Found(Value, frozen=True):
    """What is in a workspace's folder, compared with the last commit."""

    snapshot: Snapshot | None
    """None if the folder is missing or empty."""
    changes: tuple[Change, ...] = ()
    marked_epoch: int | None = None
    """The last lease of this task that worked in this very folder."""
    half_restored: bool = False
    rebooted: bool = False
