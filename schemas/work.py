"""Requests between services, in MessagePack. They are no public interface."""

from datetime import datetime
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Raw

from deadreckon.schemas import limits
from deadreckon.schemas.bundle import Signature
from deadreckon.schemas.commands import Problem
from deadreckon.schemas.events import ShadowCompared
from deadreckon.schemas.values import (
    Actor,
    ActorRole,
    Count,
    GitState,
    Mode,
    Name,
    Note,
    Retention,
    Seconds,
    Snapshot,
    Value,
)


class WorkRequest(Value, frozen=True):
    """Starts a piece of work, or with no body asks after it."""

    id: str
    body: Raw = Raw()
    offset: Annotated[int, Meta(ge=0)] = 0
    v: Literal[1] = 1


class WorkReply(Value, frozen=True):
    worker: str
    total: int | None = None
    """The size of the whole result; None while the work goes on."""
    part: bytes = b""
    error: Problem | None = None


Role = Literal["read", "values", "snapshots"]


class Authenticated(Value, frozen=True, kw_only=True):
    """A request that a person makes of control."""

    token: str | None = None
    actor: Actor | None = None


class GrantAccess(Authenticated, frozen=True, tag="grant_access"):
    task: Name
    role: Role
    epoch: int = 0
    """For the role "snapshots": the lease that the caller works under."""
    store: str | None = None
    """The store that the caller was told to use, if any."""


class Credentials(Value, frozen=True):
    access_key: str
    secret_key: str
    token: str
    endpoint: str | None
    region: str | None
    seconds: float
    """How long they last from now; a duration, so that clocks need not agree."""


class Base(Value, frozen=True):
    """Packs that several tasks may read, under a key of their own."""

    name: str
    key: bytes


class Shared(Value, frozen=True):
    """The bases under a task's private packs. Those of one tree have one prefix, and name their objects alike."""

    owner: str
    tree: str
    naming_key: bytes
    since: float
    inherited: tuple[Base, ...]
    first: Base | None
    """For what its first snapshot adds to those. A fork and a child have none."""
    frozen: Base
    """For what it has written itself and hands to a fork or a child."""

    @property
    def bases(self) -> list[Base]:
        return [*self.inherited, *([self.first] if self.first else []), self.frozen]


class Access(Value, frozen=True):
    key: bytes
    store: str
    credentials: Credentials | None = None
    shared: Shared | None = None
    fills_base: bool = False
    """It may write to the base of the task's first snapshot."""


class Clean(Authenticated, frozen=True, tag="clean"):
    task: Name
    retention: Retention
    store: str | None = None
    dry_run: bool = False
    scrub: bool = False


class Cleaned(Value, frozen=True, omit_defaults=False):
    task: str
    expired_snapshots: int = 0
    removed_objects: int = 0
    freed_bytes: int = 0
    stored_bytes: int = 0
    damage: tuple[str, ...] = ()
    suspended: bool = False
    """The task is held after the restore of a backup."""


class RotateKey(Authenticated, frozen=True, tag="rotate_key"):
    pass


class Probe(Authenticated, frozen=True, tag="probe"):
    store: str | None = None


class Finding(Value, frozen=True):
    check: str
    result: Literal["ok", "not enforced", "broken"]
    detail: str


class Erase(Authenticated, frozen=True, tag="erase"):
    task: Name
    note: Annotated[Note, Meta(min_length=1)]
    despite_unknowns: bool = False
    store: str | None = None


class Erased(Value, frozen=True, omit_defaults=False):
    id: str
    events: int
    objects: int
    descendants: tuple[str, ...] = ()
    """They were erased with it, and the counts take them in."""
    sharers: tuple[str, ...] = ()
    """They still hold a base that it had: files that it started from, or handed to a fork."""


class Prune(Authenticated, frozen=True, tag="prune"):
    tasks: Annotated[tuple[Name, ...], Meta(max_length=limits.PRUNED_AT_ONCE)]
    before: float
    """A task that has had an event since then stays, with its whole tree."""
    dry_run: bool = False
    store: str | None = None


class PrunedTree(Value, frozen=True, omit_defaults=False):
    id: str
    tasks: int = 0
    events: int = 0
    stored_bytes: int = 0
    kept: str | None = None
    """Why it stays, if it does."""


class Fork(Authenticated, frozen=True, tag="fork"):
    task: Name
    at: Count
    new: Name
    workspace: str | None = None
    note: Note = ""
    store: str | None = None
    model: str | None = None


class CreateToken(Authenticated, frozen=True, tag="create_token"):
    holder: Actor
    roles: Annotated[tuple[ActorRole, ...], Meta(min_length=1)]
    expires_in: Seconds | None = None


class RevokeTokens(Authenticated, frozen=True, tag="revoke_tokens"):
    id_or_holder: Actor


class ListTokens(Authenticated, frozen=True, tag="list_tokens"):
    pass


class Identify(Authenticated, frozen=True, tag="identify"):
    """Answered with the caller's own actor and roles."""


class Token(Value, frozen=True, omit_defaults=False):
    id: str
    actor: str
    roles: tuple[ActorRole, ...]
    created: datetime
    created_by: str
    expires: datetime | None = None
    revoked: datetime | None = None
    revoked_by: str | None = None


class Query(Authenticated, frozen=True, tag="query"):
    sql: str
    task: Name | None = None
    """If given, the views hold this task alone."""
    parquet: bool = False


class Reproject(Authenticated, frozen=True, tag="reproject"):
    """Make the projection again from the stream."""


class Reprojected(Value, frozen=True):
    events: int
    seconds: float


class Attest(Authenticated, frozen=True, tag="attest"):
    task: Name
    store: str | None = None
    under: Signature | None = None


class Attested(Value, frozen=True):
    index: bytes
    """The signed lines with which an audit bundle begins."""
    last_seq: int
    values: tuple[str, ...]


class ShowAuditKey(Authenticated, frozen=True, tag="show_audit_key"):
    pass


ControlRequest = (
    GrantAccess
    | Clean
    | RotateKey
    | Probe
    | Erase
    | Prune
    | Fork
    | CreateToken
    | RevokeTokens
    | ListTokens
    | Identify
    | Query
    | Reproject
    | Attest
    | ShowAuditKey
)


class Presence(Value, frozen=True):
    """A service's heartbeat. It only steers who tries first; the log decides who acts."""

    worker: str
    service: str
    pool: str | None = None
    tools: tuple[str, ...] = ()
    full: bool = False
    queued: int = 0
    leaving: bool = False
    keys: str | None = None
    """Names the key folder that a control works with."""
    programs: tuple[str, ...] = ()
    only_programs: bool = False
    """It takes their tasks and those tasks' children, and no others."""
    v: Literal[1] = 1

    def takes(self, program_needed: str | None) -> bool:
        return not self.only_programs if program_needed is None else program_needed in self.programs


class TakeTurn(Value, frozen=True, tag="take_turn"):
    task: Name
    turn: int
    seq: int
    """The agent must have read the stream this far."""


class OpenModel(Value, frozen=True, tag="open_model"):
    """Asks an agent to import what this model needs, ahead of a turn."""

    model: str


class CheckProgram(Value, frozen=True, tag="check_program"):
    """Asks an executor whether these arguments fit."""

    program: Name
    args: bytes
    """As JSON."""


class Review(Value, frozen=True, tag="review"):
    """Asks the reconciler to bring a task up to date now."""

    task: Name


class Rows(Value, frozen=True):
    columns: tuple[str, ...] = ()
    json: bytes = b""
    """A JSON list with one list of values a row."""
    parquet: bytes = b""
    """In place of those, if it was asked for."""


class Place(Value, frozen=True):
    """A task's folder, and the terms on which it is worked on just now."""

    task: Name
    path: str
    epoch: int
    exclude: tuple[str, ...] = ()
    cachedir_tag: bool = False
    mode: Mode = "enabled"
    generation: int = 0
    retired: tuple[str, ...] = ()
    is_new: bool = False
    """The task has no snapshot yet, so these files are as it was given them."""


class FolderRequest(Value, frozen=True):
    place: Place


class Authorize(FolderRequest, frozen=True, tag="authorize"):
    pass


class Inspect(FolderRequest, frozen=True, tag="inspect"):
    committed: Snapshot


class Seed(FolderRequest, frozen=True, tag="seed"):
    source: str
    trusted: bool = False
    """Whether a repository that the source names may be copied in, wherever it lies."""


class Checkpoint(FolderRequest, frozen=True, tag="checkpoint"):
    adopt: bool = False
    with_git: bool = False
    last_git: GitState | None = None
    at_rest: bool = False
    """Then every entry is looked at, whatever a watch says."""


class Taken(Value, frozen=True):
    snapshot: Snapshot
    shadow_problem: Problem | None = None


class Save(FolderRequest, frozen=True, tag="save"):
    """A snapshot of a folder that is about to be replaced."""


class Restore(FolderRequest, frozen=True, tag="restore"):
    """Answered with what did not come back."""

    target: str
    saved: str | None
    only: tuple[bytes, ...] | None = None
    """For a rollback: the paths that go back. All others stay."""
    original: str | None = None
    """The folder that the snapshot was made in, if that is another."""
    trusted: bool = False


class ListLeftOut(FolderRequest, frozen=True, tag="list_left_out"):
    """Answered with what a restore is known in advance not to bring back."""

    target: str


class FindIntact(FolderRequest, frozen=True, tag="find_intact"):
    candidates: tuple[str, ...]


class Rebuild(FolderRequest, frozen=True, tag="rebuild"):
    """By Git. The folder is left as it is if there are losses that were not accepted."""

    git: GitState
    saved: str | None
    accept_losses: bool
    compare_with: str | None = None


class Rebuilt(Value, frozen=True):
    losses: tuple[str, ...]
    comparison: ShadowCompared | None = None


SnapshotterRequest = Authorize | Inspect | Seed | Checkpoint | Save | Restore | ListLeftOut | FindIntact | Rebuild


class FileState(NamedTuple):
    """Of a folder only the mode counts, since the rest moves with its contents."""

    mode: int
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0
    inode: int = 0


class Change(Value, frozen=True):
    path: bytes
    kind: Literal["added", "changed", "removed"]
    at_ns: int = 0
    now: FileState | None = None
    committed_ns: int | None = None
    """Its `modified_ns` in the last commit, if it is there."""


class Found(Value, frozen=True):
    """What is in a workspace's folder, compared with the last commit."""

    snapshot: Snapshot | None
    """None if the folder is missing or empty."""
    changes: tuple[Change, ...] = ()
    marked_epoch: int | None = None
    """The last lease of this task that worked in this very folder."""
    half_restored: bool = False
    rebooted: bool = False
