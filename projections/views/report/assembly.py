"""What a reset brought back and what it left, from the events and never from the model's words."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from deadreckon.projections.state import memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import inbox, summary, timeline, traffic
from deadreckon.projections.views.provenance import Provenance
from deadreckon.projections.views.report import access as report_access
from deadreckon.projections.views.report import changes as report_changes
from deadreckon.projections.views.report import files as report_files
from deadreckon.projections.views.report.access import Access
from deadreckon.projections.views.report.changes import Change
from deadreckon.projections.views.report.files import Compared, Reset
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Status

VERSION = 1


class Need(Struct, frozen=True, kw_only=True):
    kind: str
    op: str | None = None
    text: str
    evidence: list[str] = []
    commands: list[str] = []
    events: list[int] = []
    task: str = ""


class Descendant(Struct, frozen=True, kw_only=True):
    task: str
    parent: str | None
    """None once it is erased."""
    status: Status
    prompt: str
    as_of: int


class Report(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    task: str
    status: Status
    reason: str | None
    prompt: str
    as_of: int
    """The position of the last event that it covers."""
    time: datetime
    files: list[Reset]
    changes: list[Change]
    access: list[Access]
    needs: list[Need]
    caveats: list[str]
    """What the evidence does not cover."""
    parent: str | None = None
    descendants: list[Descendant] = []
    """The tasks below it. Each finding has its `task`, whose operations and events it names."""


Finding = TypeVar("Finding", Reset, Change, Access, Need)


def _of(task: Task, findings: Iterable[Finding]) -> list[Finding]:
    return [replace(each, task=task.id) for each in findings]


def build(
    provenance: Provenance,
    now: float,
    compared: Mapping[int, Compared],
    owners: Mapping[str, Provenance],
    caveats: Sequence[str],
) -> Report:
    """`compared` has the paths that each return changed, by its position; `owners` the tasks that a fork is heir to."""
    task = provenance.task
    head = summary.overview(task, now)
    changes = list(report_changes.changes(provenance, owners))
    changes += [report_changes.exposure(task, name, seen) for name, seen in provenance.secrets.items()]
    access = list(report_access.access(provenance, now))
    return Report(
        task=task.id,
        status=head.status,
        reason=head.reason,
        prompt=timeline.brief(task.prompt, report_changes.BRIEF_CHARS),
        as_of=task.chain.n,
        time=datetime.fromtimestamp(now, UTC),
        parent=task.family.parent,
        files=_of(task, sorted(report_files.resets(provenance, compared), key=lambda reset: reset.events[-1])),
        changes=_of(task, changes),
        access=_of(task, access),
        needs=_of(task, _most_specific(list(_needs(provenance, now, changes, access)))),
        caveats=[*_gaps(provenance), *_files_outside(provenance), *caveats],
    )


_CAUSES: dict[str, type[ev.Body]] = {"held": ev.TaskHeld, "workspace": ev.WorkspaceQuestioned, "failure": ev.TaskFailed}


def _most_specific(needs: list[Need]) -> list[Need]:
    """That the task has no worker goes without saying where a need names what a worker would do."""
    is_said = any(need.kind in ("files", "worker") for need in needs)
    return [need for need in needs if not (is_said and need.kind == "unattended")]


def _needs(provenance: Provenance, now: float, changes: list[Change], access: list[Access]) -> Iterator[Need]:
    task = provenance.task
    items = inbox.items(task, now)
    for item in items:
        cause = _CAUSES.get(item.kind)
        events = provenance.events_of[item.op] if item.op else provenance.position(cause) if cause else [task.chain.n]
        yield Need(
            kind=item.kind, op=item.op, text=item.text, evidence=item.evidence, commands=item.commands, events=events
        )
    asked = {item.op for item in items}
    for op in task.ledger.open.values():
        if op.id not in asked and (need := _unattended(provenance, op)) is not None:
            yield need
    for change in changes:
        if change.standing == "exposed":
            yield Need(kind="secret", text=f"Rotate the {change.resource}. {change.text}", events=change.events)
    if provenance.awaited is not None and task.leases.current is None:
        text, events = "The files of the rewind are not back yet.", [provenance.awaited.event.envelope.n]
        yield Need(kind="files", text=text, commands=[f"deadreckon resume {task.id}"], events=events)
    left = [change for change in changes if change.op and change.remains]
    if task.leases.withdrawal is None:
        outlived = {op for rewind in provenance.rewinds for op in rewind.outlived}
        if left := [change for change in left if change.op in outlived]:
            yield _undecided(task, "rewind", left, [rewind.event.envelope.n for rewind in provenance.rewinds])
        return
    stop = provenance.withdrawals[-1][0]
    if left:
        yield _undecided(task, "stop", left, [stop])
    if still := [each for each in access if each.state == "open"]:
        text = f"The stop did not withdraw: {'; '.join(each.subject for each in still)}."
        yield Need(kind="access", text=text, commands=[c for each in still for c in each.commands], events=[stop])


def _undecided(task: Task, reset: str, left: list[Change], events: list[int]) -> Need:
    ops = memory.named([task.ledger.operations[str(change.op)] for change in left])
    commands = [command for change in left if change.standing == "stands" for command in change.commands]
    text = f"The {reset} did not reverse {ops}. Keep each, or follow its route."
    return Need(kind="changes", text=text, commands=commands, events=events)


def _unattended(provenance: Provenance, op: Operation) -> Need | None:
    """What the inbox leaves out, and no worker will settle."""
    task, events = provenance.task, provenance.events_of[op.id]
    if traffic.is_cut_off(task, op):
        return None
    if op.state == "unknown" and op.external and (op.doubt_accepted or op.halted):
        text = f"{op.id} ({op.title}) is still unknown. The task does not wait for it."
        command = inbox.resolve_command(task, op, "happened|not-happened")
        return Need(kind="doubt", op=op.id, text=text, commands=[command], events=events)
    if task.leases.current is None and task.setup.pool is None and (op.by_person or op.state == "unknown"):
        text = f"{op.id} ({op.title}) is {op.state}, and no worker has the task."
        commands = inbox.commands_to_go_on(task) if task.setup.wrapped else [f"deadreckon resume {task.id}"]
        return Need(kind="worker", op=op.id, text=text, commands=commands, events=events)
    return None


def _files_outside(provenance: Provenance) -> Iterator[str]:
    """Nothing watches them, and only the sandbox keeps commands from them."""
    operations = provenance.task.ledger.operations
    commands = [operations[op] for op, sandbox in provenance.sandboxes.items() if sandbox is None and op in operations]
    if any(map(traffic.is_accounted, commands)):
        yield "Commands' requests and connections are recorded. Their changes to files outside the workspace are not."
    if cut_off := [op for op in commands if op.lost_attempts]:
        yield f"A command that was cut off may have changed files outside the workspace: {memory.named(cut_off)}."


def _gaps(provenance: Provenance) -> Iterator[str]:
    task = provenance.task
    if task.life.erasure is not None and isinstance(erased := task.life.erasure.body, ev.TaskErased):
        yield (
            f"Event {task.chain.n} {task.life.removal} the task. It had taken {erased.outside_actions} outside "
            f"actions, {erased.unknown} of them unknown, and that reversed none."
        )
    if task.origin is not None:
        yield f"It is a fork of {task.origin.task}, whose report has its secrets, revokes, children and later actions."
    if task.chain.foreign is not None:
        yield f"{task.chain.foreign} is from a later release, and this report leaves out what it says."
    if task.chain.strays:
        yield f"The log is broken after event {task.chain.n}. What lies past the break is left out."
    for n in provenance.position(ev.ChainRepaired):
        yield f"Event {n} repaired a break in the log, which may hide an action."
    for n in provenance.position(ev.TaskHeld):
        yield f"The log lost events or came back from a backup at event {n}, and lacks what the task did last."
