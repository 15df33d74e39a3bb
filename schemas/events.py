"""The typed bodies of events. A stored event is for ever: only add types, and fields with defaults."""

from datetime import datetime
from typing import Annotated, ClassVar, Literal

import msgspec

from deadreckon.schemas import limits
from deadreckon.schemas.contracts import Contract, Reach
from deadreckon.schemas.gateway import Address, Write
from deadreckon.schemas.schedules import Moment, Occasion, Plan
from deadreckon.schemas.values import (
    Blob,
    CallName,
    Count,
    FilesChoice,
    Image,
    Index,
    Payload,
    Policy,
    RequestForm,
    Setup,
    Snapshot,
    Status,
    StopScope,
    Usage,
    Value,
    Verdict,
)

Phase = Literal["workspace", "tools", "policy", "model", "limit", "store", "worker", "program"]
PendingWork = Literal["snapshot", "copy", "restore"]
WorkspaceAction = Literal["adopted", "unchanged", "kept", "restored", "rolled_back", "rebuilt", "fell_back"]
RecoveryPhase = Literal["authorization", "replay", "restore", "fallback", "reconcile"]
Order = Literal["resend", "lookup", "ask"]
InheritedState = Literal["confirmed", "failed", "unknown", "cancelled"]


class Body(Value, frozen=True):
    TYPE: ClassVar[str]


class Origin(Value, frozen=True):
    """The task and the position that a fork was taken from."""

    task: str
    at: Count


class Lineage(Value, frozen=True):
    """Where a child stands in its tree, and the authority that its parent had."""

    parent: str
    op: str
    depth: Count
    programs: tuple[str, ...] = ()
    """Of its ancestors, from the root down."""
    policy: Policy = Policy()
    contracts: dict[str, Contract] = msgspec.field(default_factory=dict)
    has_all_tools: bool = False
    """Some ancestor is our agent, so a tool that is not among those contracts is new."""


class TaskSubmitted(Body, frozen=True):
    TYPE = "task_submitted"
    prompt: Payload
    prompt_hash: str
    setup: Setup
    origin: Origin | None = None
    """For a fork. Nothing acts on it until its `task_forked`."""
    args: Payload | None = None
    """For a registered program."""
    lineage: Lineage | None = None
    snapshot: Snapshot | None = None
    """A child's copy of its parent's files."""
    occasion: Occasion | None = None
    """For a schedule's run."""


class TaskResumed(Body, frozen=True):
    """Clears a failure and asks for a recovery. It does not undo a stop."""

    TYPE = "task_resumed"
    setup: Setup | None = None
    files: FilesChoice | None = None
    keeps_failure: bool = False
    """A program that failed stays so until it runs again itself."""
    with_parent: bool = False
    """The parent goes on, so the stop that came from it is undone after all."""


class MessageSent(Body, frozen=True):
    TYPE = "message_sent"
    text: Payload
    topic: str | None = None
    """Then it only waits to be received, and continues no task that is over."""


class StopRequested(Body, frozen=True):
    TYPE = "stop_requested"
    scope: StopScope
    job: str | None = None
    note: str = ""
    credential_seconds: Annotated[float, msgspec.Meta(ge=0, le=86_400)] | None = None
    """With the scope "all": how long the store credentials that control issues last, if it issues any."""
    with_parent: int | None = None
    """The position of the parent's stop, if it comes from that."""


class TaskFailed(Body, frozen=True):
    TYPE = "task_failed"
    phase: Phase
    reason: str
    call: str | None = None
    """The named call whose failure ended the program. The next run makes it anew."""
    more_calls: tuple[str, ...] = ()


class TaskStalled(Body, frozen=True):
    """The lease holder cannot go on just now, and keeps trying."""

    TYPE = "task_stalled"
    phase: Phase
    reason: str


class ExchangeClosed(Body, frozen=True):
    """The work that a prompt or message began is over, and the workspace has been walked once more."""

    TYPE = "exchange_closed"
    status: Status
    snapshot: Snapshot | None = None


class ChainRepaired(Body, frozen=True):
    TYPE = "chain_repaired"
    note: str


class LostAttempt(Value, frozen=True):
    """An outside action's claim that the log has lost: enough to know the call again, but not its arguments."""

    op: str
    tool: str
    key: str
    contract: Contract
    fingerprint: str | None = None
    name: str | None = None
    digest: str = ""
    write: Write | None = None


class TaskHeld(Body, frozen=True):
    """The log lacks whatever the task did after `since`: it came back from a backup, or the server lost events."""

    TYPE = "task_held"
    since: datetime
    epoch: int
    """Beyond any lease that the lost events may have given."""
    reached: int | None = None
    """The position that the log is known to have had, if the server lost events."""
    attempts: tuple[LostAttempt, ...] = ()
    """Those whose very operations are lost. Each becomes an unknown operation."""


class HoldReleased(Body, frozen=True):
    TYPE = "hold_released"
    note: str


class Pruned(Value, frozen=True):
    """What a repeat of a task's start needs to know."""

    status: Status
    prompt_hash: str
    owner: str


class TaskErased(Body, frozen=True):
    """The tombstone. The events before it are removed; its `n` and `prev` say how many there were, and their hash."""

    TYPE = "task_erased"
    note: str
    outside_actions: int = 0
    unknown: int = 0
    pruned: Pruned | None = None
    """Set if it went for its age."""


class LeaseAcquired(Body, frozen=True):
    TYPE = "lease_acquired"
    epoch: int
    worker: str
    program: bool = False
    """The worker is the task's own loop."""
    command: str | None = None
    """What runs that program again."""
    follows_path: bool = False
    """What it records has to be reached by the next run, unless this one ends cleanly."""
    on_demand: bool = False
    """It takes the task only when someone else asks for a call, so nothing waits for it."""
    ready: bool = False
    """There is nothing to recover: a program with no files was unloaded in good order."""


class LeaseRegained(Body, frozen=True):
    """A program that had only been silent goes on under the lease that expired, since nobody took over."""

    TYPE = "lease_regained"
    epoch: int


class ClockStepped(Body, frozen=True):
    """Its writer's time of day has jumped. The envelope's `clock` says how far."""

    TYPE = "clock_stepped"


class Unloaded(Value, frozen=True):
    """A registered program has done all that it could. It runs again once there is news, or a wait can end."""

    seen: int
    waits: tuple[str, ...] = ()
    until: datetime | None = None
    """When one of its calls may go on with no event to say so."""


class LeaseReleased(Body, frozen=True):
    TYPE = "lease_released"
    epoch: int
    dormant: bool = False
    """No service has anything to do until the next event."""
    unloaded: Unloaded | None = None
    in_tree: bool = False
    """It has a parent or children."""


class LeaseExpired(Body, frozen=True):
    TYPE = "lease_expired"
    epoch: int
    reason: str


class WorkerEnded(Body, frozen=True):
    """Seen on its own host: the worker's process and all that its attempts started are dead."""

    TYPE = "worker_ended"
    worker: str


class WorkspaceSaved(Body, frozen=True):
    """A pinned snapshot of what a restore is about to replace."""

    TYPE = "workspace_saved"
    snapshot: Snapshot


class WorkspaceQuestioned(Body, frozen=True):
    TYPE = "workspace_questioned"
    reason: str
    details: tuple[str, ...] = ()
    choices: tuple[FilesChoice, ...] = ("keep", "restore")


class WorkspacePending(Body, frozen=True):
    """The files take a while. Until `workspace_recovered` the model may be asked, and nothing may write."""

    TYPE = "workspace_pending"
    epoch: int
    work: PendingWork
    """The first snapshot of a `--workspace`, the copy that `--from` makes, or the restore of the last commit."""
    path: str
    left_out: tuple[str, ...] = ()
    """What is known not to come back."""
    sandboxed: bool = False


class WorkspaceRecovered(Body, frozen=True):
    TYPE = "workspace_recovered"
    action: WorkspaceAction
    path: str
    snapshot: Snapshot
    changed: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    """What did not come back."""
    as_of: int | None = None
    """After a fallback, the position of the commit whose files these are."""
    sandboxed: bool = False
    """Then commands see it at one path, wherever it lies."""


class ShadowCompared(Body, frozen=True):
    """What Git rebuilt, beside the same commit's snapshot restored aside."""

    TYPE = "shadow_compared"
    error: str | None = None
    """Why the snapshot did not come back exactly."""
    lost_by_git: int = 0
    lost_by_snapshot: int = 0
    lost_by_git_paths: tuple[str, ...] = ()
    lost_by_snapshot_paths: tuple[str, ...] = ()


class CheckpointFailed(Body, frozen=True):
    TYPE = "checkpoint_failed"
    kind: str
    reason: str
    blocking: bool = True
    """The task runs no further tool until a checkpoint succeeds. Not so in shadow mode."""


class SnapshotPinned(Body, frozen=True):
    TYPE = "snapshot_pinned"
    at: int
    pinned: bool = True
    note: str = ""


class CleanupStarted(Body, frozen=True):
    """From here on no commit may rely on these objects, nor on any snapshot that was begun earlier."""

    TYPE = "cleanup_started"
    expired: tuple[int, ...] = ()
    """The positions of the snapshots that are no longer kept."""
    packs: tuple[str, ...] = ()
    blobs: tuple[str, ...] = ()


class CleanupFinished(Body, frozen=True):
    TYPE = "cleanup_finished"
    removed: tuple[str, ...]
    freed_bytes: int
    stored_bytes: int
    damage: tuple[str, ...] = ()
    dormant: bool = False


class ToolsLoaded(Body, frozen=True):
    TYPE = "tools_loaded"
    contracts: dict[str, Contract]
    definitions: Payload
    reach: dict[str, Reach] = msgspec.field(default_factory=dict)
    shapes: dict[str, str] = msgspec.field(default_factory=dict)
    """A digest of each tool's parameters, with their defaults."""


class PolicyLoaded(Body, frozen=True):
    TYPE = "policy_loaded"
    policy: Policy


class LooseningWithheld(Body, frozen=True):
    """A file that the task could have changed allows more than before. Only what tightens is in force."""

    TYPE = "loosening_withheld"
    of: Literal["policy", "contracts"]
    digest: str | None = None
    """Of what the file says. None once it is no longer looser."""
    details: tuple[str, ...] = ()


class ChangeAccepted(Body, frozen=True):
    """A person accepts each withheld loosening, and that the program leaves its recorded path."""

    TYPE = "change_accepted"
    note: str = ""


class PhaseRecord(Value, frozen=True):
    phase: RecoveryPhase
    seconds: float
    failure: str | None = None
    """The kind of failure, such as denied, store, damaged, git or needs_person."""
    reason: str | None = None


class RecoveryFinished(Body, frozen=True):
    TYPE = "recovery_finished"
    epoch: int
    seconds: float
    phases: tuple[PhaseRecord, ...] = ()


class PhasesRecorded(Body, frozen=True):
    """Those of a recovery that did not finish, or the reconcile phase, which comes after."""

    TYPE = "phases_recorded"
    epoch: int
    phases: tuple[PhaseRecord, ...]


class Intent(Value, frozen=True):
    op: str
    key: str
    call_id: str
    tool: str
    args: Payload
    repeat_of: str | None = None
    problem: str | None = None
    """Why the call could not be read. Such an operation is born cancelled."""


class ModelReplied(Body, frozen=True):
    TYPE = "model_replied"
    turn: int
    seen: int
    """The position of the last event that the request was built from."""
    model: str
    text: Payload
    intents: tuple[Intent, ...] = ()
    raw: Payload | None = None
    """The provider's own message, to send back as it came."""
    usage: Usage = Usage()
    cut_short: bool = False
    request_digest: str | None = None
    """Of the body that the provider was sent, for a replay to check itself against."""
    form: RequestForm | None = None
    prefix: str | None = None
    """A digest of the system prompt, tools and messages to which its thinking blocks are bound."""
    dropped_calls: int = 0
    """How many calls a reply that was cut short had begun. None of them runs."""


class ReplyDiscarded(Body, frozen=True):
    """A reply that was paid for and cannot be used. It is not part of memory."""

    TYPE = "reply_discarded"
    turn: int
    model: str
    cause: Literal["refused", "empty", "broken", "overflow"]
    reason: str
    usage: Usage = Usage()


class ModelUnavailable(Body, frozen=True):
    """A request failed in a way that waiting may cure."""

    TYPE = "model_unavailable"
    reason: str
    until: datetime
    tries: int
    lasted: float
    """The seconds spent on tries and pauses by `until`. Time in which no worker ran does not count."""


class ModelCircled(Body, frozen=True):
    """The model's last turns only repeated earlier ones. First it is told, and then a person is asked."""

    TYPE = "model_circled"
    turns: int
    calls: Payload
    ask: bool = False


class MemoryCompacted(Body, frozen=True):
    TYPE = "memory_compacted"
    keep_from: int
    """The index in memory of the first entry that the summary does not replace."""
    summary: Payload
    cause: Literal["threshold", "overflow"]
    usage: Usage = Usage()
    seen: int | None = None
    """The position of the last event that the request for the summary was built from."""
    record_bytes: int | None = None
    """How much of the record that request could hold; each overflow halves it."""
    request_digest: str | None = None
    form: RequestForm | None = None


class CallIntended(Body, frozen=True):
    """A call by a task's own loop. Its name stands for the intent from run to run."""

    TYPE = "call_intended"
    op: str
    key: str
    name: CallName
    tool: str
    args: Payload
    digest: str
    """Of the arguments, so that the name cannot be used for others."""
    guarded: bool = False
    """A model chose it, so the repeat guard compares it with confirmed operations too."""
    repeat_of: str | None = None
    batch: str | None = None
    """The name of the map that it is an item of."""


class StepRecorded(Body, frozen=True):
    """A value that a task's own loop gets back when it runs again."""

    TYPE = "step_recorded"
    name: CallName
    kind: Literal["step", "turn", "state"]
    value: Payload
    usage: Usage = Usage()
    snapshot: Snapshot | None = None
    covers: tuple[int, ...] = ()
    """The positions of the calls and steps that were made inside it, which a later run skips with it."""
    began: int | None = None
    """The log's position when it began, if other events came before this one."""


class StepStarted(Body, frozen=True):
    """It may change the workspace, so a recovery takes back what it had done."""

    TYPE = "step_started"
    name: CallName


class StepFailed(Body, frozen=True):
    """The program caught this and went on, so a later run must meet it too."""

    TYPE = "step_failed"
    name: CallName
    reason: str
    error: Payload | None = None
    """The exception's class and state, if it can be made again from them."""
    cancelled_after: float | None = None
    """If it was cancelled, as by a timeout: how many seconds that timeout may have run."""
    covers: tuple[int, ...] = ()


class WaitStarted(Body, frozen=True):
    """A program waits for a time, a message or a child. A later run keeps this deadline."""

    TYPE = "wait_started"
    name: CallName
    until: datetime | None = None
    topic: str | None = None
    """The empty one stands for messages that have none."""
    child: str | None = None


class WaitEnded(Body, frozen=True):
    """Unless its time ran out, it has taken its topic's oldest message, or its child's last news."""

    TYPE = "wait_ended"
    name: CallName
    timed_out: bool = False


class ChildChanged(Body, frozen=True):
    """How a child stands. The counts take in its own children."""

    TYPE = "child_changed"
    child: str
    n: int
    """Its position then."""
    status: Status
    reason: str = ""
    answer: Payload | None = None
    stopped_with_parent: bool = False
    doubts: int = 0
    descendants: int = 0
    turns: int = 0
    spent: Usage = Usage()
    era: int = 0
    """The epoch of its last hold. After a loss its positions are given out anew."""


class PathLeft(Body, frozen=True):
    """A run went another way than an earlier one, and was stopped."""

    TYPE = "path_left"
    reason: str


class PathClosed(Body, frozen=True):
    """A block ended cleanly, and its task has not finished. A later one may go on under new names."""

    TYPE = "path_closed"
    left_open: bool = False
    """The program chose so, and nothing waits for it. Otherwise a call is still to be made."""
    snapshot: Snapshot | None = None


class ProgramFinished(Body, frozen=True):
    TYPE = "program_finished"
    answer: Payload = Payload("")


class TaskRewound(Body, frozen=True):
    """Memory and the workspace's pointer are as they were at event `to`. The ledger is not."""

    TYPE = "task_rewound"
    to: Count
    note: str = ""
    below: tuple[str, ...] = ()
    """What the tasks below it have done outside since, as the model is told."""


class Remembered(Value, frozen=True):
    """A model's reply, or else words for it."""

    reply: ModelReplied | None = None
    said: Payload = Payload("")
    by_person: bool = False


class InheritedAttempt(Value, frozen=True):
    started: datetime
    contract: Contract
    outcome: Literal["succeeded", "refused", "lost", "absent"]


class InheritedOperation(Value, frozen=True, kw_only=True):
    op: str
    owner: str
    """The task whose log has its claims, and which alone may attempt or undo it."""
    key: str
    tool: str
    args: Payload
    actor: str
    intended: datetime
    changed: datetime
    state: InheritedState
    attempts: tuple[InheritedAttempt, ...] = ()
    reason: str = ""
    receipt: Payload | None = None
    fingerprint: str | None = None
    told: Payload
    told_error: bool = False
    undoes: str | None = None
    undone_by: str | None = None
    revokes: bool = False
    doubt_accepted: bool = False
    images: tuple[Image, ...] = ()
    aliases: tuple[str, ...] = ()
    defaults: Payload | None = None
    write: Write | None = None
    parent: str | None = None
    connections: tuple[Address, ...] = ()
    missed: bool = False
    """It acted outside, and the fork's memory lacks its result."""
    partly: bool = False
    size: Annotated[int, msgspec.Meta(ge=0, le=limits.BATCH_ITEMS)] = 0
    done: tuple[int, ...] = ()
    rank: Index = 0
    """Its place, from 1, in the order in which the parent's operations last changed."""


class HistoryInherited(Body, frozen=True):
    """A part of what a fork inherits. A fork that was cut off sends its parts again."""

    TYPE = "history_inherited"
    start: Index = 0
    """The index in memory of this part's first entry."""
    memory: tuple[Remembered, ...] = ()
    operations: tuple[InheritedOperation, ...] = ()


class TaskForked(Body, frozen=True):
    """The inheritance is whole. Its ledger is the parent's as of the event with this position and hash."""

    TYPE = "task_forked"
    parent_n: int
    parent_hash: str
    read: Index = 0
    """How many entries of memory the model had been sent."""
    last_op: Index = 0
    keep_from: Index = 0
    recap: Payload | None = None
    answer: Payload | None = None
    snapshot: Snapshot | None = None
    note: str = ""


class OperationEvent(Body, frozen=True):
    op: str


class EarlierListing(Value, frozen=True):
    """What a lookup by content listed just before an attempt. All of it is digests."""

    likenesses: tuple[str, ...]
    """Of what its receipt will look like, or that of each item."""
    scope: str = ""
    """Of what the lookup was asked."""
    seen: tuple[str, ...] | None = None
    """The entries that match already. None if the lookup failed."""
    ends: tuple[str, ...] = ()
    """The first and the last entries, by which a later listing shows that it reaches back this far."""
    whole: tuple[int, str] | None = None
    """Its length and a digest of it, if entries that match have no ids."""


class AttemptStarted(OperationEvent, frozen=True):
    """The claim."""

    TYPE = "attempt_started"
    attempt: int
    epoch: int
    contract: Contract
    fingerprint: str
    aliases: tuple[str, ...] = ()
    """Further fingerprints: of the arguments as they were stated, and with their defaults."""
    defaults: Payload | None = None
    """With the first attempt: pairs of a path and a value, for the arguments that the caller left out."""
    under: str | None = None
    """For a request: the command that sends it this time."""
    earlier: EarlierListing | None = None
    size: Annotated[int, msgspec.Meta(ge=0, le=limits.BATCH_ITEMS)] = 0
    """How many items its batch has."""
    items: tuple[int, ...] = ()
    """Those that this attempt sends, if not all."""
    kept: Payload | None = None
    """For a request: the arguments that its lookup needs. They are only in the store, as a reply is."""


class AttemptRefused(OperationEvent, frozen=True):
    """This attempt did nothing. That says nothing about earlier ones."""

    TYPE = "attempt_refused"
    reason: str
    retry_after: float | None = None
    snapshot: Snapshot | None = None


class OperationConfirmed(OperationEvent, frozen=True):
    TYPE = "operation_confirmed"
    receipt: Payload
    snapshot: Snapshot | None = None
    evidence: str | None = None
    """What settled it, if not the attempt's own return."""
    images: tuple[Image, ...] = ()
    child: Setup | None = None
    """Of the child that it starts. Control makes that task once this is in the log."""
    already_done: bool = False
    """The service said so, and this attempt did nothing."""


class OperationFailed(OperationEvent, frozen=True):
    TYPE = "operation_failed"
    reason: str
    snapshot: Snapshot | None = None
    partly: bool = False
    """For an inherited one: its owner knows that a part of it happened."""


class OperationUnknown(OperationEvent, frozen=True):
    TYPE = "operation_unknown"
    reason: str
    over: bool = False
    """The attempt's code is known to have stopped."""
    retry_after: float | None = None
    snapshot: Snapshot | None = None


class OperationCancelled(OperationEvent, frozen=True):
    TYPE = "operation_cancelled"
    reason: str
    repeats: str | None = None
    reworded: str | None = None
    """Its own fingerprint, if it is not identical to the operation that it may repeat."""


class OperationResolved(OperationEvent, frozen=True):
    TYPE = "operation_resolved"
    verdict: Verdict
    note: str
    retry: bool = False
    receipt: Payload | None = None
    items: tuple[int, ...] = ()


class ResultDelivered(OperationEvent, frozen=True):
    """A proxy's caller has now been told that it happened, after a time in which it could not know."""

    TYPE = "result_delivered"


class DoubtCarried(OperationEvent, frozen=True):
    """The operation stays unknown, and its contract lets the task go on."""

    TYPE = "doubt_carried"


class EvidenceRecorded(OperationEvent, frozen=True):
    """Something learnt about an attempt outside its commit. It moves no result and no pointer."""

    TYPE = "evidence_recorded"
    attempt: int
    kind: Literal["receipt", "refusal", "error", "output"]
    content: Payload


class StepOrdered(OperationEvent, frozen=True):
    TYPE = "step_ordered"
    step: Order
    reason: str


class LookupFinished(OperationEvent, frozen=True):
    TYPE = "lookup_finished"
    started: datetime
    found: int = 0
    receipts: tuple[Payload, ...] = ()
    error: str | None = None
    retry_after: float | None = None
    items: tuple[int, ...] = ()
    """Those of a batch that it found. There is a receipt only once it finds them all."""
    doubt: str | None = None
    """Why what it did not find is not known to be absent."""
    dormant: bool = False


class ApprovalRequested(OperationEvent, frozen=True):
    TYPE = "approval_requested"
    revision: int
    reason: str
    defaults: Payload | None = None
    """As in a claim. The approval is for these."""


class ApprovalGranted(OperationEvent, frozen=True):
    """Holds for this operation's tool and arguments, which never change, at this revision."""

    TYPE = "approval_granted"
    revision: int
    expires: datetime
    note: str = ""


class ApprovalDenied(OperationEvent, frozen=True):
    TYPE = "approval_denied"
    note: str = ""


class UndoRequested(Body, frozen=True):
    TYPE = "undo_requested"
    op: str
    key: str
    undoes: str
    note: str = ""


class UndoneByHand(OperationEvent, frozen=True):
    """A person says that they reversed it themselves. Nothing runs."""

    TYPE = "undone_by_hand"
    note: str


class RevokeRequested(Body, frozen=True):
    TYPE = "revoke_requested"
    op: str
    key: str
    tool: str
    note: str = ""


class RequestIntended(Body, frozen=True):
    """A command, or the job that it started, wants to send a write."""

    TYPE = "request_intended"
    op: str
    key: str
    parent: str
    write: Write
    instead_of: str | None = None
    """An earlier run's write that this may repeat, so that a person is asked."""


class CommandReached(OperationEvent, frozen=True):
    """Recorded before the first byte. An address with no name says that the command cannot be watched."""

    TYPE = "command_reached"
    address: Address
    how: Literal["read", "connection"]


class ReplyMissed(OperationEvent, frozen=True):
    """Its caller did not get the reply. Said of a command, it holds for all of its requests."""

    TYPE = "reply_missed"


class HoldMet(OperationEvent, frozen=True):
    """This unknown operation has kept a command from something, so the task now waits for it to be settled."""

    TYPE = "hold_met"
    by: str


class FilesCommitted(Body, frozen=True):
    """The workspace in the middle of a command, before its Git push leaves. Under `wrap`, before any write."""

    TYPE = "files_committed"
    op: str
    snapshot: Snapshot


class ReplyReplayed(Body, frozen=True):
    """A command that was started anew has come to this write again. It gets the reply, and nothing is sent."""

    TYPE = "reply_replayed"
    op: str
    by: str
    differs: bool = False
    """Its body is another, and a person has said that such writes are the same."""


class ConversationPiece(Value, frozen=True):
    file: str
    blob: Blob
    is_first: bool = False
    """The file begins with it. Otherwise it follows the earlier pieces."""


class ConversationKept(Body, frozen=True):
    """What a wrapped agent has added to its conversation, and the workspace just after that was read."""

    TYPE = "conversation_kept"
    op: str
    session: str
    moment: str
    pieces: tuple[ConversationPiece, ...] = ()
    snapshot: Snapshot | None = None
    told: int = 0
    """The conversation now has the notes and messages up to this position."""
    repeat_of: str | None = None
    """What the tool call that follows means to repeat."""


class JobStarted(Body, frozen=True):
    TYPE = "job_started"
    job: str
    op: str
    host: str
    command: str


class JobEnded(Body, frozen=True):
    TYPE = "job_ended"
    job: str
    how: Literal["exited", "stopped", "lost"]
    exit_code: int | None = None


class ScheduleAdded(Body, frozen=True):
    """It replaces one of the same name. Its actor owns the runs."""

    TYPE = "schedule_added"
    name: str
    plan: Plan
    key: str
    """Goes into the ids of its runs."""
    after: Moment
    """Only later times count."""
    login: str | None = None
    """The id of the token that added it, whose authority it has."""


class ScheduleRemoved(Body, frozen=True):
    TYPE = "schedule_removed"
    name: str


class ScheduleFired(Body, frozen=True):
    """The claim of a run. Control makes that task once this is in the log."""

    TYPE = "schedule_fired"
    occasion: Occasion
    run: str


class ScheduleSkipped(Body, frozen=True):
    TYPE = "schedule_skipped"
    occasion: Occasion
    reason: str


class RunSubmitted(Body, frozen=True):
    """There is a task with the id that was claimed."""

    TYPE = "run_submitted"
    run: str
    id_was_taken: bool = False


class SchedulesRestored(Body, frozen=True):
    """From a backup, or with a home that was copied."""

    TYPE = "schedules_restored"


BODIES: dict[str, type[Body]] = {
    kind.TYPE: kind for kind in (*Body.__subclasses__(), *OperationEvent.__subclasses__()) if kind is not OperationEvent
}
