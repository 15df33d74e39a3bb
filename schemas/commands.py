"""What users send to `deadreckon.cmd.<name>`, and what comes back."""

from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, get_args

from msgspec import Meta

from deadreckon.schemas.contracts import Contract, Reach
from deadreckon.schemas.schedules import Cron, ScheduleSummary
from deadreckon.schemas.values import (
    Actor,
    CallName,
    Count,
    FilesChoice,
    Name,
    Note,
    Seconds,
    Setup,
    Status,
    StopScope,
    Usage,
    Value,
    Verdict,
)

Text = Annotated[str, Meta(min_length=1)]
Reason = Annotated[Note, Meta(min_length=1)]


class AnyCommand(Value, frozen=True, kw_only=True, forbid_unknown_fields=True):
    NAME: ClassVar[str]
    request_id: Name
    """Sending the same id again has no further effect."""
    token: str | None = None
    actor: Actor | None = None
    """Who sends it, on a server that asks for no token. With a token, the actor is the token's."""
    v: Literal[1] = 1


class Command(AnyCommand, frozen=True, kw_only=True):
    task: Name


class Submit(Command, frozen=True, kw_only=True):
    NAME = "submit"
    prompt: Text
    setup: Setup
    args: dict[str, Any] = {}  # noqa: RUF012
    """For a registered program."""
    checked: bool = False
    """The sender has that program, and the arguments fit it. Otherwise a worker of the pool is asked."""


class Resume(Command, frozen=True, kw_only=True):
    NAME = "resume"
    setup: Setup | None = None
    """Its fields that are not at their default replace the recorded ones."""
    changes: dict[str, Any] = {}  # noqa: RUF012
    """Fields of the setup by name, which may also go back to their default."""
    files: FilesChoice | None = None
    by_program: bool = False
    """The task's own loop sends it, as it runs again."""


class Accept(Command, frozen=True, kw_only=True):
    NAME = "accept"
    note: Note = ""


class Send(Command, frozen=True, kw_only=True):
    NAME = "send"
    text: Text | dict[str, Any] | list[Any] | int | float | bool
    topic: Name | None = None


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
    items: tuple[int, ...] = ()
    """With "partly": those of a batch that happened, counted from 1."""
    attempt: Count | None = None
    """The last attempt that the sender knows of. If there is a later one, the verdict is refused."""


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


class UndoByHand(Command, frozen=True, kw_only=True):
    NAME = "undo_by_hand"
    op: Name
    note: Reason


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


class Acquire(Command, frozen=True, kw_only=True):
    """Take the lease of a task whose loop is a program. Answer the worker's heartbeats first."""

    NAME = "acquire"
    worker: Name


class Leased(Command, frozen=True, kw_only=True):
    epoch: Count


class Terms(Contract, frozen=True, forbid_unknown_fields=True):
    """A contract in which a misspelt term is an error."""

    accounted: None = None
    """We watch only the commands that we start."""
    role: None = None
    batch: None = None
    """The worker itself reads its service's answers, and chooses a contract for each tool."""
    errors: tuple[()] = ()
    error_if: None = None
    when: tuple[()] = ()


class Claim(Leased, frozen=True, kw_only=True):
    """Ask what a named call needs next."""

    NAME = "claim"
    name: CallName
    tool: Name
    args: dict[str, Any] = {}  # noqa: RUF012
    contract: Terms = Terms(declared=False)
    reach: Reach = Reach()
    offers: tuple[Name, ...] = ()
    """Other tools whose unknown operations this worker can settle."""
    guarded: bool = False
    repeat_of: Name | None = None


class Report(Leased, frozen=True, kw_only=True):
    """Say how an attempt ended."""

    NAME = "report"
    op: Name
    attempt: Count
    outcome: Literal["receipt", "refusal", "error", "timeout", "already_done"]
    receipt: Any = None
    reason: Note = ""
    retry_after: Seconds | None = None


class Found(Leased, frozen=True, kw_only=True):
    """Say what a lookup found, or why it failed."""

    NAME = "found"
    op: Name
    started: Annotated[datetime, Meta(tz=True)]
    """As the instruction gave it."""
    receipts: list[Any] | None = None
    error: Reason | None = None
    retry_after: Seconds | None = None


class Recall(Leased, frozen=True, kw_only=True):
    """Ask for a recorded step."""

    NAME = "recall"
    name: CallName
    kind: Literal["step", "turn"] = "step"


class Record(Leased, frozen=True, kw_only=True):
    """Record a step. The first value under a name stands."""

    NAME = "record"
    name: CallName
    value: Any
    kind: Literal["step", "turn"] = "step"
    usage: Usage = Usage()


class Finish(Leased, frozen=True, kw_only=True):
    """End the program with an answer, or with an error."""

    NAME = "finish"
    answer: str = ""
    error: Reason | None = None
    call: CallName | None = None
    """The failed call that caused the error. The next run makes it anew."""
    offers: tuple[Name, ...] = ()


class Leave(Leased, frozen=True, kw_only=True):
    """Give the lease back."""

    NAME = "leave"


class AddSchedule(AnyCommand, frozen=True, kw_only=True):
    """At each time of `cron`, submit a task. The last four fields are those of `submit`."""

    NAME = "schedule_add"
    name: Name
    cron: Cron
    zone: str = "UTC"
    prompt: Text
    setup: Setup
    args: dict[str, Any] = {}  # noqa: RUF012
    checked: bool = False


class RemoveSchedule(AnyCommand, frozen=True, kw_only=True):
    NAME = "schedule_remove"
    name: Name


class ListSchedules(AnyCommand, frozen=True, kw_only=True):
    NAME = "schedule_list"


ScheduleCommand = AddSchedule | RemoveSchedule | ListSchedules
WORKER_COMMANDS: tuple[type[Command], ...] = (Acquire, *Leased.__subclasses__())
TASK_COMMANDS: dict[str, type[Command]] = {
    kind.NAME: kind for kind in (*Command.__subclasses__(), *WORKER_COMMANDS) if kind is not Leased
}
COMMANDS: dict[str, type[AnyCommand]] = {**TASK_COMMANDS, **{kind.NAME: kind for kind in get_args(ScheduleCommand)}}


class Instruction(Value, frozen=True):
    """What a worker outside does next."""

    do: Literal["perform", "look_up", "wait", "ask_person", "run", "done", "failed", "doubt"]
    op: str | None = None
    tool: str | None = None
    args: Any = None
    key: str | None = None
    attempt: int | None = None
    timeout: float | None = None
    started: datetime | None = None
    value: Any = None
    """A receipt, or a step's value."""
    reason: str | None = None
    retry_after: float | None = None
    until: datetime | None = None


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
    epoch: int | None = None
    next: Instruction | None = None
    late: bool = False
    """A report came too late to be the attempt's result, and counts as evidence."""
    schedules: tuple[ScheduleSummary, ...] = ()
    warning: str | None = None
    """About the schedules as a whole."""
