"""What users send to `deadreckon.cmd.<name>`, and what comes back."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from deadreckon.schemas.values import (
    Actor,
    Count,
    FilesChoice,
    Name,
    Note,
    Seconds,
    Setup,
    Status,
    StopScope,
    Value,
    Verdict,
)

Text = Annotated[str, Meta(min_length=1)]
Reason = Annotated[Note, Meta(min_length=1)]


class Command(Value, frozen=True, kw_only=True, forbid_unknown_fields=True):
    NAME: ClassVar[str]
    task: Name
    request_id: Name
    """Sending the same id again has no further effect."""
    token: str | None = None
    actor: Actor | None = None
    """Who sends it, on a server that asks for no token. With a token, the actor is the token's."""
    v: Literal[1] = 1


class Submit(Command, frozen=True, kw_only=True):
    NAME = "submit"
    prompt: Text
    setup: Setup


class Resume(Command, frozen=True, kw_only=True):
    NAME = "resume"
    setup: Setup | None = None
    files: FilesChoice | None = None


class Send(Command, frozen=True, kw_only=True):
    NAME = "send"
    text: Text


class Stop(Command, frozen=True, kw_only=True):
    NAME = "stop"
    scope: StopScope = "exchange"
    job: Name | None = None
    note: Note = ""


class Resolve(Command, frozen=True, kw_only=True):
    NAME = "resolve"
    op: Name
    verdict: Verdict
    note: Reason
    retry: bool = False
    receipt: Any = None


class Approve(Command, frozen=True, kw_only=True):
    NAME = "approve"
    op: Name
    note: Note = ""
    expires_in: Seconds | None = None


class Deny(Command, frozen=True, kw_only=True):
    NAME = "deny"
    op: Name
    note: Note = ""


class Undo(Command, frozen=True, kw_only=True):
    NAME = "undo"
    op: Name
    note: Note = ""


class Pin(Command, frozen=True, kw_only=True):
    NAME = "pin"
    at: Count | None = None
    pinned: bool = True
    note: Note = ""


class Rewind(Command, frozen=True, kw_only=True):
    NAME = "rewind"
    to: Count
    note: Note = ""


class Repair(Command, frozen=True, kw_only=True):
    NAME = "repair"
    note: Reason


class Release(Command, frozen=True, kw_only=True):
    NAME = "release"
    note: Reason


class Revoke(Command, frozen=True, kw_only=True):
    NAME = "revoke"
    tool: Name
    note: Note = ""


COMMANDS: dict[str, type[Command]] = {kind.NAME: kind for kind in Command.__subclasses__()}


class Problem(Value, frozen=True):
    code: str
    message: str
    retry_after: float | None = None


class Reply(Value, frozen=True):
    ok: bool
    n: int = 0
    """The task's position after the command."""
    changed: bool = False
    status: Status | None = None
    error: Problem | None = None
