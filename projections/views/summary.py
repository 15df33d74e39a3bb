"""A task as `run`, `resume`, `show` and `list` print it."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from deadreckon.projections.decide import last_checks, reconciliation, status
from deadreckon.projections.decide.settlement import LookUp, WaitUntil
from deadreckon.projections.state import family, memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Job, Task
from deadreckon.projections.views import inbox, relatives, traffic, waiting
from deadreckon.schemas.events import Origin
from deadreckon.schemas.values import Payload, Snapshot, Status, as_time


class OperationSummary(Struct, frozen=True):
    id: str
    tool: str
    state: str
    attempts: int
    effect: str | None
    args: Any
    receipt: Any
    reason: str | None
    key: str
    duplicates: int
    undoes: str | None
    undone_by: str | None
    revokes: bool
    name: str | None
    owner: str | None
    """The task that it was inherited from."""
    evidence: list[dict[str, Any]]
    parent: str | None = None
    """Of a request: the command that last sent it."""
    request: traffic.Request | None = None
    reached: traffic.Reached | None = None
    cut_off: bool = False
    """It is a command that was cut off and left no doubt."""
    batch: str | None = None
    """The map that it is an item of."""
    child: str | None = None
    """The task that it started."""
    partly: bool = False
    """Only a part of it is known to have happened, whatever its state."""
    items: int | None = None
    """How many it has, if it is a batch."""
    items_done: list[int] = []
    """With `partly`: those that happened, counted from 1."""
    verdict_due: datetime | None = None
    """If it is unknown, and its contract is still at work on that."""
    last_check_due: datetime | None = None
    """If it is yet to be checked for a duplicate."""

    @property
    def plain_state(self) -> str:
        """A part that happened must not read as nothing."""
        return "partly" if self.partly and self.state not in ("attempted", "unknown") else self.state


class JobSummary(Struct, frozen=True):
    id: str
    state: str
    command: str
    exit_code: int | None
    text: str


class Access(Struct, frozen=True):
    withdrawn: bool
    text: str
    credentials_end: datetime | None
    """When the last store credentials that control issued for the task expire, at the latest."""
    revoke: list[str]
    """Commands that withdraw tools' access at their services."""


class Overview(Struct, frozen=True):
    id: str
    status: Status
    reason: str | None
    prompt: str
    turns: int
    updated: datetime
    parent: str | None


class Summary(Overview, frozen=True):
    answer: str | None
    model: str
    workspace: str | None
    tokens: dict[str, int]
    cached_tokens: int
    """The part of the input that was read from the provider's cache."""
    reasoning_tokens: int
    """A part of the output."""
    cost: float | None
    """In US dollars, of the replies whose price is known."""
    events: int
    revision: int
    forked_from: Origin | None
    snapshot: Snapshot | None
    saved: list[str]
    """Commands that bring back what restores replaced."""
    skipped_messages: list[int]
    operations: list[OperationSummary]
    jobs: list[JobSummary]
    access: Access
    inbox: list[inbox.Item]
    """Its own, and then those of the tasks below it."""
    program: str | None = None
    wrapped: str | None = None
    """What `wrap` runs in it: "command", "pi" or "codex"."""
    result: Any = None
    """What a registered program returned, as JSON."""
    children: list[relatives.ChildSummary] = []
    tree: relatives.Totals | None = None
    """If it has children."""
    waits: list[waiting.WaitSummary] = []
    unread: dict[str, int] = {}
    """How many messages it has yet to receive, by topic."""
    last_check_due: datetime | None = None
    """When the last of its operations is to be checked for a duplicate. Until then its status may change."""


def of_operation(task: Task, op: Operation) -> OperationSummary:
    partly = op.partly and op.state != "confirmed"
    return OperationSummary(
        op.id,
        op.tool,
        op.state,
        len(op.attempts),
        op.attempts[-1].contract.effect if op.attempts else None,
        op.args.value,
        op.receipt.value if op.receipt else None,
        op.reason or None,
        op.key,
        op.duplicates,
        op.undoes,
        op.undone_by,
        op.revokes,
        op.name,
        op.owner,
        [{"time": as_time(e.at), "kind": e.kind, "actor": e.actor, "text": e.text} for e in op.evidence],
        op.parent,
        traffic.request(op),
        traffic.reached(op),
        traffic.is_cut_off(task, op),
        op.batch,
        family.started_by(task.id, op),
        partly,
        op.size or None,
        sorted(op.done) if partly else [],
    )


def _verdict_due(task: Task, op: Operation, now: float) -> float | None:
    step = reconciliation.step_for(task, op, now) if op.state == "unknown" and task.readable else None
    if isinstance(step, LookUp) and op.lookups:  # a look on the way there
        step = reconciliation.step_for(task, op, op.lookups[-1].ended_at)
    return step.verdict_at or step.at if isinstance(step, WaitUntil) else None


def _with_timers(task: Task, now: float, owed: Mapping[str, float]) -> Iterator[OperationSummary]:
    for op in traffic.under_commands(task):
        shown, verdict, check = of_operation(task, op), _verdict_due(task, op, now), owed.get(op.id)
        shown = shown if verdict is None else replace(shown, verdict_due=as_time(verdict))
        yield shown if check is None else replace(shown, last_check_due=as_time(check))


def of_job(job: Job) -> JobSummary:
    if job.ended is None:
        text = "is being stopped" if job.stop_requested else "is running"
        return JobSummary(job.id, "running", job.command, None, text)
    return JobSummary(job.id, job.ended.how, job.command, job.ended.exit_code, memory.job_ending(job.ended))


def of_access(task: Task, now: float) -> Access:
    done = {op.tool for op in task.ledger.operations.values() if op.revokes and op.state not in ("failed", "cancelled")}
    revocable = (name for name, reach in task.authority.reach.items() if reach.revoke)
    offers = [f"deadreckon revoke {task.id} {name}" for name in revocable if name not in done]
    if (withdrawal := task.leases.withdrawal) is None:
        return Access(False, "the task's worker may use its store", None, offers)
    text, ends = "control gives no new worker the task's key or credentials", None
    if (seconds := withdrawal.credential_seconds) is None:
        text += "; workers reach the store with their own rights, which only you can withdraw"
    elif withdrawal.last_access_at is None:
        text += f"; those of its present worker last up to {seconds / 60:.0f} min after it lets go"
    elif (left := withdrawal.last_access_at + seconds - now) > 0:
        ends = as_time(now + left)
        text += f"; those that were issued last up to {left / 60:.0f} min more, until {ends:%H:%M:%S} UTC"
    else:
        text += "; all that were issued have expired"
    return Access(True, text, ends, offers)


def overview(task: Task, now: float) -> Overview:
    standing, updated = status.standing(task, now), as_time(task.updated_at)
    facts = task.prompt.text, task.memory.turns, updated, task.family.parent
    return Overview(task.id, standing.status, standing.reason or None, *facts)


def may_need_person(child: family.Child) -> bool:
    """Whether a summary needs the child's own log. Of one that completed, its parent's says enough."""
    return child.status != "completed"


def summarize(task: Task, now: float, answer: Any, descendants: Mapping[str, Task] | None = None) -> Summary:
    below, owed = descendants or {}, {op.id: at for op, at in last_checks.owed(task)}
    saves = (n for n, kept in task.files.snapshots.items() if kept.saved and not kept.expired)
    return Summary(
        **asdict(overview(task, now)),
        answer=answer if answer is None else Payload(answer).text,
        model=task.setup.model,
        workspace=task.files.path or task.setup.workspace,
        tokens={"input": task.memory.spent.input_tokens, "output": task.memory.spent.output_tokens},
        cached_tokens=task.memory.spent.cached_tokens,
        reasoning_tokens=task.memory.spent.reasoning_tokens,
        cost=task.memory.spent.cost,
        events=task.chain.n,
        revision=task.authority.revision,
        forked_from=task.origin,
        snapshot=task.files.snapshot,
        saved=[f"deadreckon restore {task.id} --at {n} --to DIR" for n in saves],
        skipped_messages=task.chain.skipped,
        operations=list(_with_timers(task, now, owed)),
        jobs=[of_job(job) for job in task.ledger.jobs.values()],
        access=of_access(task, now),
        inbox=[item for each in (task, *below.values()) for item in inbox.items(each, now)],
        program=task.setup.program,
        wrapped=task.setup.wrapped,
        result=answer if task.setup.program else None,
        children=relatives.children(task, now, below),
        tree=relatives.totals(task),
        waits=waiting.open_waits(task),
        unread=waiting.unread(task),
        last_check_due=as_time(max(owed.values())) if owed else None,
    )
