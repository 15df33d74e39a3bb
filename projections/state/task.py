"""A task's state: everything that its events say."""

from msgspec import Struct, field

from deadreckon.projections.state.family import Family
from deadreckon.projections.state.life import Life
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.schedules import Schedules
from deadreckon.projections.state.wrapping import Wrapping
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract, Reach
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.schedules import Occasion
from deadreckon.schemas.values import FilesChoice, GitState, Payload, Policy, Setup, Snapshot, Status, Usage


class Lease(Struct):
    epoch: int
    worker: str
    ready: bool = False
    program: bool = False
    follows_path: bool = False
    n: int = 0
    """The position at which it was taken."""
    pending: ev.WorkspacePending | None = None
    """While it works on the files, and the model need not wait for that."""


class Said(Struct, frozen=True, gc=False):
    """Words for the model: a person's, or a note from deadreckon."""

    n: int
    content: Payload
    by_person: bool


class Compaction(Struct, frozen=True):
    keep_from: int
    recap: Payload


class Moment(Struct, frozen=True, gc=False):
    """Memory from event `n` until the next moment. Both lists only grow, so moments can share them."""

    n: int
    memory: list[Said | ev.ModelReplied]
    length: int
    unread: list[Said]
    unread_length: int
    compaction: Compaction | None
    answer: Payload | None
    retold: dict[str, str]


class Job(Struct):
    id: str
    op: str
    host: str
    command: str
    stop_requested: bool = False
    ended: ev.JobEnded | None = None
    ended_at: float | None = None
    ended_n: int = 0


class Kept(Struct):
    snapshot: Snapshot
    at: float
    saved: bool = False
    """It holds what a restore replaced, and was never the task's commit."""
    pinned: bool = False
    expired: bool = False


class Withdrawal(Struct):
    """After `stop --all`, only the lease that was under way gets keys and credentials, to record what it had begun."""

    epoch: int
    credential_seconds: float | None
    last_access_at: float | None
    """None while that lease lasts."""


class Asking(Struct):
    """How the model has been answering since a person last resumed the task, wrote to it or took it back."""

    since: int = 0
    """The length of memory then."""
    cut_short_turns: int = 0
    discarded: list[ev.ReplyDiscarded] = field(default_factory=list)
    """Since its last usable reply."""
    compacted: bool = False
    """Since its last usable reply."""
    unpriced: bool = False
    """Its last reply came with no cost."""
    circled: ev.ModelCircled | None = None
    circled_at: int = 0
    """The length of memory then."""

    @property
    def needs_person(self) -> bool:
        return self.circled is not None and self.circled.ask


class Mail(Struct, frozen=True, gc=False):
    n: int
    at: float
    content: Payload


class Wait(Struct, gc=False):
    n: int
    terms: ev.WaitStarted
    timed_out: bool = False
    mail: Mail | None = None
    news: ev.ChildChanged | None = None


class Program(Struct):
    """What is known of a task's own loop."""

    args: Payload | None = None
    calls: dict[str, Operation] = field(default_factory=dict)
    steps: dict[str, ev.StepRecorded] = field(default_factory=dict)
    command: str | None = None
    on_demand: bool = False
    left_open: bool = False
    """Its last run ended cleanly and chose not to finish the task."""
    path: dict[int, str] = field(default_factory=dict)
    """By position, the steps and the calls with an effect that no cleanly ended block has closed."""
    left: ev.PathLeft | None = None
    positions: dict[str, int] = field(default_factory=dict)
    """Of each recorded value."""
    failures: dict[str, list[ev.StepFailed]] = field(default_factory=dict)
    steps_under_way: dict[str, bool] = field(default_factory=dict)
    """For each, whether its block has failed, so that it was not cut off."""
    waits: dict[str, Wait] = field(default_factory=dict)
    ended_waits: dict[str, Wait] = field(default_factory=dict)
    unloaded: ev.Unloaded | None = None
    news_n: int = 0
    """The position of the last event that may let a registered program, or its ledger, go on."""
    deaths: int = 0
    """How many of its workers in a row have died with nothing new recorded."""


class Revision(Struct, frozen=True):
    number: int
    cause: str


class Stray(Struct, frozen=True):
    """A stored message that does not continue the chain."""

    seq: int
    reason: str
    event: Event | None


class Chain(Struct):
    """How far its log has been read, and what did not fit."""

    n: int = 0
    seq: int = 0
    hash: str = ""
    messages: int = 0
    """How many the stream should have, strays included."""
    strays: list[Stray] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    foreign: str | None = None
    """The first event that this release cannot read."""
    requests: set[str] = field(default_factory=set)
    clocks: dict[str, float] = field(default_factory=dict)
    """The last offset of each boot that has written to it."""
    hold: ev.TaskHeld | None = None
    era: int = 0
    """The epoch of its last hold."""


class Leases(Struct):
    """Who works on it, and who did."""

    epoch: int = 0
    current: Lease | None = None
    lapsed: Lease | None = None
    """A program's lease that expired, while no other has been taken."""
    last_worker: str = ""
    ended_at: float = 0.0
    withdrawal: Withdrawal | None = None
    released: bool = True
    """False from the moment that a lease is taken until one is given back in good order."""
    recovery_wanted: bool = False
    recoveries_wanted: int = 0
    """So far. One that is under way may have passed what a new wish is about."""
    stall: ev.TaskStalled | None = None

    def want_recovery(self) -> None:
        self.recovery_wanted = True
        self.recoveries_wanted += 1


class Authority(Struct):
    """The tools that it has, and the policy that binds it."""

    contracts: dict[str, Contract] = field(default_factory=dict)
    reach: dict[str, Reach] = field(default_factory=dict)
    definitions: Payload | None = None
    policy: Policy = Policy()
    revision: int = 1
    revised: dict[str | None, Revision] = field(default_factory=dict)
    """The last revision that bore on each tool, and under None the last that bore on all."""
    shapes: dict[str, str] = field(default_factory=dict)
    withheld: dict[str, ev.LooseningWithheld] = field(default_factory=dict)
    accepted: dict[str, str | None] = field(default_factory=dict)
    """The digests of the loosenings that a person has accepted."""


class Memory(Struct):
    """What the model has said and been told, and what that has cost."""

    entries: list[Said | ev.ModelReplied] = field(default_factory=list)
    unread: list[Said] = field(default_factory=list)
    compaction: Compaction | None = None
    retold: dict[str, str] = field(default_factory=dict)
    """What stands in memory for results that a rewind went back past, by operation."""
    moments: list[Moment] = field(default_factory=list)
    rewound_n: int = 0
    """The position of the last rewind."""
    turns: int = 0
    """All that were taken. A rewind gives none back."""
    forgotten_turns: int = 0
    spent: Usage = Usage()
    """Over all restarts. A rewind gives nothing back."""
    asking: Asking = field(default_factory=Asking)
    outage: ev.ModelUnavailable | None = None
    context_tokens: int = 0
    """The size of the next request: what the provider last counted, and an estimate of what came since."""
    only_grew: bool = False
    """Whether the next request is one that the provider accepted, with more messages."""
    must_see_n: int = 0
    """A reply to a request from before this position cannot end the exchange."""


class Foretold(Struct, frozen=True):
    """What the model was told of a workspace that was not there yet."""

    path: str | None
    sentences: tuple[str, ...] = ()


class Files(Struct):
    """The workspace and its snapshots."""

    path: str | None = None
    snapshot: Snapshot | None = None
    workspace_epoch: int = 0
    """The lease that last took over a folder."""
    committed_at: float = 0.0
    snapshot_epoch: int = 0
    snapshot_at: float = 0.0
    snapshots: dict[int, Kept] = field(default_factory=dict)
    """Every move of the pointer, and every save before a restore, by position."""
    git: tuple[int, GitState] | None = None
    """The last state that Git reconstruction can reach, and its position."""
    generation: int = 0
    retired: set[str] = field(default_factory=set)
    """Packs that the janitor is removing."""
    pack_bytes: int = 0
    uncommitted: list[Operation] = field(default_factory=list)
    """Operations that may have changed files since the last commit."""
    question: ev.WorkspaceQuestioned | None = None
    choice: FilesChoice | None = None
    going_back: bool = False
    """The files of a rewind or a fork are not in place yet."""
    may_be_ahead: bool = False
    """Events were lost since the workspace was last recovered."""
    foretold: Foretold | None = None
    """From when the model may be asked ahead of the files, until some lease has finished its recovery."""

    def differ_from(self, snapshot: Snapshot) -> bool:
        return self.snapshot is None or self.snapshot.id != snapshot.id

    def snapshot_position(self, n: int) -> int | None:
        """The position of the snapshot that holds the files as of event `n`."""
        if n in self.snapshots:
            return n
        return next((at for at, kept in reversed(self.snapshots.items()) if at <= n and not kept.saved), None)


class Ledger(Struct):
    """Its operations. The smaller collections are indexes, so that no decision has to scan them all."""

    operations: dict[str, Operation] = field(default_factory=dict)
    last_op: int = 0
    batch: list[Operation] = field(default_factory=list)
    open: dict[str, Operation] = field(default_factory=dict)
    active: dict[str, Operation] = field(default_factory=dict)
    """The open ones, less the doubts that the task carries and that only a person or late evidence can settle."""
    watched: dict[str, Operation] = field(default_factory=dict)
    """Failed operations whose receipt has come after all, until that confirms them."""
    unchecked: dict[str, Operation] = field(default_factory=dict)
    """Settled operations whose lookup is asked once more, when the lag has passed."""
    duplicated: dict[str, Operation] = field(default_factory=dict)
    """Those with a duplicate that no person has taken note of."""
    unlisted: dict[str, str] = field(default_factory=dict)
    """By title, an operation that happened and that its last check did not find. Such a lookup proves no absence."""
    recovered: dict[str, Operation] = field(default_factory=dict)
    """A model's calls that happened while it could not know, and that it may therefore ask for in other words."""
    by_likeness: dict[str, list[Operation]] = field(default_factory=dict)
    unverified: dict[str, Operation] = field(default_factory=dict)
    """Plainly confirmed operations whose lookup is asked once, when the exchange ends."""
    by_fingerprint: dict[str, list[Operation]] = field(default_factory=dict)
    unheard: dict[str, list[Operation]] = field(default_factory=dict)
    """What commands did outside with no result to show for it. `unheard.py` keeps it."""
    lost: set[str] = field(default_factory=set)
    """Operations that stand for calls which the log has lost. They have no arguments, so none is attempted."""
    jobs: dict[str, Job] = field(default_factory=dict)

    @property
    def running_jobs(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.ended is None]

    @property
    def in_flight(self) -> list[Operation]:
        return [op for op in self.active.values() if op.state == "attempted"]

    @property
    def unsettled(self) -> list[Operation]:
        """Operations that are in flight or unknown."""
        return [op for op in self.open.values() if op.state != "intended"]

    @property
    def doubts(self) -> list[Operation]:
        return [op for op in self.operations.values() if op.state == "unknown" or op.duplicates]

    @property
    def tools_needed(self) -> set[str]:
        """To settle, check or undo what has been called."""
        owing = self.active, self.watched, self.unverified, self.unchecked
        return {op.tool for ops in owing for op in ops.values()}

    def job_of(self, command: Operation) -> Job | None:
        return next((job for job in self.jobs.values() if job.op == command.id), None)

    def op_id(self, ahead: int = 1) -> str:
        return f"op-{self.last_op + ahead}"


class Task(Struct):
    id: str
    owner: str = ""
    prompt: Payload = Payload("")
    prompt_hash: str = ""
    setup: Setup = Setup(model="")
    origin: ev.Origin | None = None
    occasion: Occasion | None = None
    created_at: float = 0.0
    updated_at: float = 0.0

    chain: Chain = field(default_factory=Chain)
    life: Life = field(default_factory=Life)
    leases: Leases = field(default_factory=Leases)
    authority: Authority = field(default_factory=Authority)
    memory: Memory = field(default_factory=Memory)
    program: Program = field(default_factory=Program)
    files: Files = field(default_factory=Files)
    ledger: Ledger = field(default_factory=Ledger)
    family: Family = field(default_factory=Family)
    wrapping: Wrapping = field(default_factory=Wrapping)
    mail: dict[str, list[Mail]] = field(default_factory=dict)
    """The messages that are yet to be received, by topic."""
    schedules: Schedules | None = None
    """Only in the log of the schedules."""

    @property
    def exists(self) -> bool:
        return self.chain.seq > 0

    @property
    def readable(self) -> bool:
        """Whether this release knows all that has happened, and so may act."""
        return not self.chain.strays and self.chain.foreign is None and self.life.stage not in ("forking", "erased")

    @property
    def final_status(self) -> Status:
        """Once its exchange is over."""
        if self.life.failure is not None or self.life.stopped:
            return "failed" if self.life.failure else "stopped"
        return "completed_with_doubts" if self.ledger.doubts or self.family.doubts else "completed"

    @property
    def program_needed(self) -> str | None:
        """The program that its worker must have: its own, or else that of its nearest ancestor."""
        lineage = self.family.lineage
        return self.setup.program or (lineage.programs[-1] if lineage and lineage.programs else None)

    @property
    def step_has_workspace(self) -> bool:
        """Whether a step of the present lease is at work in the folder."""
        return self.holds(self.files.workspace_epoch) and not all(self.program.steps_under_way.values())

    @property
    def calls_in_flight(self) -> list[Operation]:
        """What all other work waits for. The requests of this lease's jobs go on beside it."""
        return [op for op in self.ledger.in_flight if op.write is None or not self.holds(op.attempts[-1].epoch)]

    def become(self, other: "Task") -> None:
        """In place, since services keep hold of a task's state."""
        for name in self.__struct_fields__:
            setattr(self, name, getattr(other, name))

    def holds(self, epoch: int) -> bool:
        return (lease := self.leases.current) is not None and lease.epoch == epoch

    def may_regain(self, epoch: int) -> bool:
        lapsed = self.leases.lapsed
        return lapsed is not None and lapsed.epoch == self.leases.epoch == epoch and self.chain.hold is None

    def has_access(self, epoch: int) -> bool:
        """Whether this lease may use the task's store."""
        return self.holds(epoch) and (self.leases.withdrawal is None or self.leases.withdrawal.epoch == epoch)

    def note(self, text: str) -> None:
        self.memory.unread.append(Said(self.chain.n, Payload(text), by_person=False))

    def note_of_recovery(self, text: str) -> None:
        """If the model was asked ahead of it, an answer that it gave or gives without this note does not count."""
        self.note(text)
        if self.files.foretold is not None:
            self.memory.must_see_n = self.chain.n
            if self.life.answer is not None and not self.life.is_closed:
                self.life.drop_answer()
