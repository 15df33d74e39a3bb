"""What a lease holder asks of `advance`, and what it gets back."""

from collections.abc import Collection
from typing import Literal, Protocol

from msgspec import Struct

from deadreckon.projections.decide.attempts import Meaning
from deadreckon.projections.state.operation import Operation
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract, Reach
from deadreckon.schemas.gateway import Reaching, Write
from deadreckon.schemas.values import Clock, Payload


class Run(Protocol):
    """One run of a program, in Python or over NATS."""

    def has_tool(self, op: Operation) -> bool: ...

    def awaits(self, op: Operation) -> bool:
        """Whether it is making this call now. One that an earlier run left behind is attempted only then."""

    def has_reached(self, op: Operation) -> bool: ...

    def missed_before(self, op: Operation) -> str | None:
        """A name that an earlier run recorded before this call, and that this run has not come to."""

    @property
    def calls_at_once(self) -> int: ...


class Claim(Struct, frozen=True):
    """To attempt an operation of `Ready.perform`, whose arguments the holder has read."""

    op: Operation
    meaning: Meaning
    epoch: int
    clock: Clock
    earlier: ev.EarlierListing | None = None
    size: int = 0
    """How many items its batch has."""


class Connect(Struct, frozen=True):
    """To let a command, or the job that it started, read from an address or connect to it."""

    command: Operation
    reaching: Reaching
    is_request: bool = False
    """It stands for a write to a scratch host, whose route is known to need no approval."""


class Groundwork(Struct, frozen=True):
    """What a request's first claim records for its lookup."""

    kept: Payload | None = None
    earlier: ev.EarlierListing | None = None


class Send(Struct, frozen=True):
    """To let it send a write."""

    command: Operation
    write: Write
    key: str
    """For the operation, if it needs a new one."""
    epoch: int
    clock: Clock
    by_job: bool = False
    groundwork: Groundwork | None = None


class Turn(Struct, frozen=True):
    """To ask our agent's model."""


class Declare(Struct, frozen=True):
    """To have a program's tool on record."""

    tool: str
    contract: Contract
    reach: Reach
    in_use: Collection[str]
    shape: str | None = None


class Call(Struct, frozen=True):
    """To have a program's call on record, with its tool."""

    name: str
    declare: Declare
    args: Payload
    digest: str
    key: str
    guarded: bool = False
    repeat_of: str | None = None
    batch: str | None = None


class Result(Struct, frozen=True):
    """To learn how a recorded call stands."""

    op: Operation


class Step(Struct, frozen=True):
    """To get a program's recorded value, or else leave to compute it."""

    name: str
    is_turn: bool = False


class Wait(Struct, frozen=True):
    """To have a program's wait on record, and to end it. With neither a topic nor a child, it sleeps."""

    name: str
    seconds: float | None = None
    topic: str | None = None
    child: str | None = None
    beside: Collection[str] = ()
    """The run's other open waits. Of those that can end, the one whose moment came first does."""


class Ending(Struct, frozen=True):
    """To end a program's run. With neither an answer nor an error, its task stays open."""

    answer: Payload | None = None
    error: ev.TaskFailed | None = None
    has_blocked_call: bool = False


Request = Claim | Connect | Send | Turn | Declare | Call | Result | Step | Wait | Ending


class Wants(Struct, frozen=True):
    request: Request | None = None
    """None asks what there is to do."""
    run: Run | None = None


class Answer(Struct, frozen=True):
    kind: Literal[
        "done",
        "compute",  # the step is not recorded, or the request lacks its groundwork
        "replay",  # the request gets the reply of an earlier one
        "waits",
        "behind",  # another wait ends first
        "failed",
        "invalid",
        "task stopped",
        "task failed",
        "connection",  # it needs approval, and so has to be sent as a request first
        "promised",  # the task stays open for a call that waits for approval, or has it
        # These keep a call from its result, and are not just about to give way.
        "approval",
        "person",
        "verdict",
        "tool",
        "accepted",
        "rival",
        "off path",
    ]
    reason: str = ""
    op: Operation | None = None
    """The call's own operation, or the one that holds it."""
    until: float | None = None


class Ready(Struct, frozen=True):
    """At most one kind of work, and perhaps an answer. The holder does the work, and asks again."""

    append: ev.Body | None = None
    recover: bool = False
    perform: tuple[Operation, ...] = ()
    """Each needs a `Claim`. There are several only if they may run side by side."""
    look_up: Operation | None = None
    ask_model: bool = False
    run_program: bool = False
    answer: Answer | None = None
    wake_at: float | None = None
    reason: str = ""
    """For the wait until then."""

    @property
    def has_work(self) -> bool:
        return bool(self.append or self.recover or self.perform or self.look_up or self.ask_model or self.run_program)


NOTHING = Ready()
