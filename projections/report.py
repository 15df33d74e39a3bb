"""What a reset brought back and what it left, from the events and never from the model's words."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from deadreckon.projections import inbox, memory, routes, story, summary
from deadreckon.projections.ledger import Operation
from deadreckon.projections.task import Task
from deadreckon.projections.trail import Return, Rewind, Sighting, Trail
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Reach, Route
from deadreckon.schemas.values import Status

VERSION = 1
_BRIEF_CHARS = 300

Outcome = Literal["returned", "reverted", "removed"]
Standing = Literal["stands", "unknown", "unrecorded", "exposed", "undone", "ruled_out"]
AccessState = Literal["withdrawn", "ending", "unknown", "open"]


class Path(Struct, frozen=True):
    path: str
    outcome: Outcome


class Compared(Struct, frozen=True):
    paths: list[Path]
    more: int


class Reset(Struct, frozen=True, kw_only=True):
    """One time that files came back."""

    kind: str
    """restored, rolled_back, rebuilt, fell_back or rewound."""
    time: datetime
    text: str
    folder: str
    paths: list[Path]
    more_paths: int
    not_returned: list[str]
    saved: str | None
    """The command that brings back what was replaced."""
    events: list[int]


class Change(Struct, frozen=True, kw_only=True):
    """An action outside the workspace, or a secret that got out."""

    op: str | None
    tool: str | None
    resource: str | None
    args: str
    receipt: str
    standing: Standing
    remains: bool
    """Whether something of it is, or may be, still out there."""
    duplicates: int = 0
    text: str
    route: Route | None
    advice: str
    commands: list[str]
    events: list[int]


class Access(Struct, frozen=True, kw_only=True):
    subject: str
    state: AccessState
    text: str
    commands: list[str] = []
    events: list[int] = []


class Need(Struct, frozen=True, kw_only=True):
    kind: str
    op: str | None = None
    text: str
    evidence: list[str] = []
    commands: list[str] = []
    events: list[int] = []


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


def build(
    trail: Trail, now: float, compared: Mapping[int, Compared], owners: Mapping[str, Trail], caveats: Sequence[str]
) -> Report:
    """`compared` has the paths that each return changed, by its position; `owners` the tasks that a fork is heir to."""
    task = trail.task
    head = summary.overview(task, now)
    changes = [*_changes(trail, owners), *(_exposure(task, name, seen) for name, seen in trail.secrets.items())]
    access = list(_access(trail, now))
    return Report(
        task=task.id,
        status=head.status,
        reason=head.reason,
        prompt=story.brief(task.prompt, _BRIEF_CHARS),
        as_of=task.n,
        time=datetime.fromtimestamp(now, UTC),
        files=sorted(_resets(trail, compared), key=lambda reset: reset.events[-1]),
        changes=changes,
        access=access,
        needs=list(_needs(trail, now, changes, access)),
        caveats=[*_gaps(trail), *caveats],
    )


_RETURN_TEXTS = {
    "restored": "restored to the snapshot of event {}",
    "rolled_back": "rolled back to the snapshot of event {}",
    "unchanged": "equal to the snapshot of event {} already",
    "rebuilt": "rebuilt by Git as of event {}",
    "fell_back": "set back to event {} by a person's choice, since the last commit could not be read",
}
# The log says how the folder had moved from its commit, and the return did the opposite.
_OPPOSITES: dict[str, Outcome] = {"added": "removed", "removed": "returned", "changed": "reverted"}


def _sampled(changed: Sequence[str]) -> Compared:
    paths, more = [], 0
    for line in changed:
        path, _, kind = line.removesuffix(")").rpartition(" (")
        if kind in _OPPOSITES:
            paths.append(Path(path, _OPPOSITES[kind]))
        elif (count := line.removeprefix("and ").removesuffix(" more")).isdecimal():
            more = int(count)
    return Compared(paths, more)


def _resets(trail: Trail, compared: Mapping[int, Compared]) -> Iterator[Reset]:
    task = trail.task
    yield from (_reset(task, each, compared.get(each.event.envelope.n)) for each in trail.returns)
    for rewind in trail.rewinds:
        if any(each.rewind is rewind for each in trail.returns):
            continue
        if rewind is trail.awaited:
            files = "No worker has put the files back yet."
        else:
            files = "The task had no files." if rewind.source is None else "Another came before its files were back."
        header = rewind.event.envelope
        yield Reset(
            kind="rewound",
            time=header.time,
            text=f"{_rewound(rewind)} {files}",
            folder=task.workspace_path or "",
            paths=[],
            more_paths=0,
            not_returned=[],
            saved=None,
            events=[header.n],
        )


def _rewound(rewind: Rewind) -> str:
    return f"{rewind.event.envelope.actor} rewound the task to event {rewind.to}."


def _reset(task: Task, returned: Return, compared: Compared | None) -> Reset:
    body, header, saved, rewind = returned.body, returned.event.envelope, returned.saved, returned.rewind
    text = f"{_rewound(rewind)} " if rewind else ""
    text += f"The workspace was {_RETURN_TEXTS.get(body.action, 'kept as it was').format(returned.source)}."
    replaced = body.action not in ("unchanged", "kept", "adopted")
    if returned.found_vacant:
        text += f" It was missing or empty. Files and folders that it has again: {body.snapshot.entries}."
    elif saved is None and replaced:
        text += " What was replaced equals a snapshot that was pinned earlier."
    elif saved is not None and task.snapshots[saved].expired:
        text += " The snapshot of what was replaced has been unpinned, and has expired."
    listed = compared or _sampled(body.changed if replaced else ())
    left_out = body.left_out if replaced else body.changed
    kept = saved is not None and not task.snapshots[saved].expired
    return Reset(
        kind="rewound" if rewind else body.action,
        time=header.time,
        text=text,
        folder=body.path,
        paths=listed.paths,
        more_paths=listed.more,
        not_returned=[*left_out, *([f"any files written by {returned.lost}"] if returned.lost else [])],
        saved=f"deadreckon restore {task.id} --at {saved} --to DIR" if kept else None,
        events=sorted(n for n in (returned.source, rewind.event.envelope.n if rewind else None, saved, header.n) if n),
    )


def _changes(trail: Trail, owners: Mapping[str, Trail]) -> Iterator[Change]:
    undos = {each.task.id: _undos(each.task) for each in (trail, *owners.values())}
    for op in trail.task.operations.values():
        if op.by_person or not op.external:
            continue
        owner = owners.get(op.owner or "")
        theirs = owner.task.operations.get(op.id) if owner else None
        if owner is not None and theirs is not None and theirs.key == op.key:  # it may have been undone there since
            if change := _outside(owner, theirs, undos[owner.task.id].get(op.id)):
                text = f"{change.text} It belongs to {op.owner}: see its events {', '.join(map(str, change.events))}."
                yield replace(change, text=text, events=trail.events_of[op.id])
        elif change := _outside(trail, op, undos[trail.task.id].get(op.id)):
            text = f"{change.text} That is as of the fork: the record of {op.owner}, its owner, is gone."
            yield replace(change, text=text, commands=[]) if op.owner else change


def _undos(task: Task) -> dict[str, Operation]:
    return {op.undoes: op for op in task.operations.values() if op.undoes and op.state != "cancelled"}


def _outside(trail: Trail, op: Operation, undo: Operation | None) -> Change | None:
    if op.state in ("confirmed", "unknown", "attempted"):
        return _command(trail, op) if op.tool in routes.COMMAND_TOOLS else _action(trail, op, undo)
    if op.state == "failed" and op.resolved_by is not None:
        return _change(trail, op, "ruled_out", f"It did not happen, by a person's word: {op.reason}.")
    return None


def _change(
    trail: Trail,
    op: Operation,
    standing: Standing,
    text: str,
    *,
    resource: str | None = None,
    route: Route | None = None,
    advice: str = "",
    commands: Sequence[str] = (),
    undo: Operation | None = None,
) -> Change:
    return Change(
        op=op.id,
        tool=op.tool,
        resource=resource or trail.reach.get(op.tool, Reach()).resource,
        args=story.brief(op.args, _BRIEF_CHARS),
        receipt=story.brief(op.receipt, _BRIEF_CHARS) if op.receipt else "",
        standing=standing,
        remains=standing not in ("undone", "ruled_out"),
        duplicates=op.duplicates,
        text=text,
        route=route,
        advice=advice,
        commands=list(commands),
        events=sorted([*trail.events_of[op.id], *(trail.events_of[undo.id] if undo else ())]),
    )


def _command(trail: Trail, op: Operation) -> Change:
    sandbox = trail.sandboxes.get(op.id, trail.sandbox)
    text = {"confirmed": "It ran", "attempted": "It is running"}.get(op.state, "It was cut off")
    if sandbox is not None and sandbox.shared and not sandbox.network:
        text += " with shared folders. What it wrote there is not recorded."
        resource, advice = ", ".join(sandbox.shared), "No snapshot holds a shared folder. Use its own backup."
        return _change(trail, op, "unrecorded", text, resource=resource, route="restore_separately", advice=advice)
    text += " outside the sandbox." if sandbox is None else " in a sandbox that was not sealed."
    advice = "Read the command and its output, and check whatever it could reach."
    commands = [f"deadreckon result {trail.task.id} {op.id}"] if op.receipt or op.printed else []
    text += " What it did outside the workspace is not recorded."
    return _change(trail, op, "unrecorded", text, advice=advice, commands=commands)


def _action(trail: Trail, op: Operation, undo: Operation | None) -> Change:
    task = trail.task
    reach = trail.reach.get(op.tool, Reach())
    contract = task.contracts.get(op.tool) or replace(op.attempts[-1].contract, undo=False)
    standing: Standing = "stands"
    commands = []
    if op.state != "confirmed":
        standing = "unknown"
        text = "It is in flight." if op.state == "attempted" else f"It may have happened: {op.reason}."
    else:
        text = f"It took effect {op.duplicates + 1} times." if op.duplicates else "It happened."
        text += f" The only evidence is a person's word: {op.reason}." if op.by_word_alone else ""
        if contract.undo and (undo is None or undo.state == "failed"):
            commands.append(f"deadreckon undo {task.id} {op.id}")
    if undo is not None and undo.state == "confirmed":
        text += f" {undo.actor} had it undone by {undo.id}."
        contract = replace(contract, undo=False)
        if op.duplicates:
            text += " An undo answers for one receipt, so the others may stand."
        elif reach.reversible is False:
            text += " The tool says that it cannot be wholly reversed."
        else:
            return _change(trail, op, "undone", text, undo=undo)
    elif undo is not None:
        standing = "unknown" if undo.state in ("attempted", "unknown") else standing
        text += f" Its undo, {undo.id}, is {undo.state}" + (f": {undo.reason}." if undo.reason else ".")
    advice = ("Find out first. If it happened: " if op.state != "confirmed" else "") + routes.advice(contract, reach)
    advice += f" Its activity is recorded in: {reach.activity_log}." if reach.activity_log else ""
    route = routes.route(task.contracts.get(op.tool, contract), reach)
    return _change(trail, op, standing, text, route=route, advice=advice, commands=commands, undo=undo)


def _exposure(task: Task, name: str, sightings: list[Sighting]) -> Change:
    places = [
        f"the {place} of {memory.named(ops)}"
        for place in ("arguments", "output")
        if (ops := [task.operations[op] for op in dict.fromkeys(s.op for s in sightings if s.place == place)])
    ]
    return Change(
        op=None,
        tool=None,
        resource=f"secret {name}",
        args="",
        receipt="",
        standing="exposed",
        remains=True,
        text=f"It was in {' and in '.join(places)}. The log has only its mask.",
        route="rotate_secret",
        advice=f"Give {name} a new value, and revoke the old one where it was issued.",
        commands=[],
        events=sorted({sighting.event for sighting in sightings}),
    )


def _access(trail: Trail, now: float) -> Iterator[Access]:
    task = trail.task
    if task.erasure is not None:
        return
    yield _store_access(trail, now)
    revokes = {op.tool: op for op in task.operations.values() if op.revokes and op.state != "cancelled"}
    outside = [name for name, contract in task.contracts.items() if contract.effect == "external"]
    used = [op.tool for op in task.operations.values() if op.external]
    names = dict.fromkeys([*outside, *task.reach, *used, *revokes])
    yield from (_tool_access(trail, name, revokes.get(name)) for name in names if name not in routes.COMMAND_TOOLS)
    if commands := [name for name in names if name in routes.COMMAND_TOOLS]:
        reached = "all that the worker's user can" if trail.sandbox is None else "what the sandbox lets through"
        yield Access(
            subject=f"commands ({', '.join(commands)})",
            state="open",
            text=f"They can reach {reached}. No stop signs an account out.",
            commands=[f"deadreckon inventory {task.id}"],
            events=trail.position(ev.ToolsLoaded),
        )
    for job in task.jobs.values():
        if job.ended is None or job.ended.how == "stopped":
            yield Access(
                subject=job.id,
                state="withdrawn" if job.ended else "ending" if job.stop_requested else "open",
                text=f"It {summary.of_job(job).text}: {job.command}",
                commands=[] if job.stop_requested or job.ended else [f"deadreckon stop {task.id} --job {job.id}"],
                events=trail.events_of[job.id],
            )


def _store_access(trail: Trail, now: float) -> Access:
    task, subject = trail.task, "the task's key and store"
    events = [n for pair in trail.withdrawals for n in pair if n is not None]
    if (withdrawal := task.withdrawal) is None:
        text = f"It was withdrawn, and event {events[-1]} gave it back." if events else "Its worker may use them."
        commands = [f"deadreckon stop {task.id} --all"]
        return Access(subject=subject, state="open", text=text, commands=commands, events=events)
    access = summary.of_access(task, now)
    ending = withdrawal.last_access_at is None or access.credentials_end is not None
    text = f"{access.text[0].upper()}{access.text[1:]}."
    return Access(subject=subject, state="ending" if ending else "withdrawn", text=text, events=events)


def _tool_access(trail: Trail, name: str, revoke: Operation | None) -> Access:
    task = trail.task
    reach = trail.reach.get(name, Reach())
    state: AccessState = "open"
    events = trail.events_of[revoke.id] if revoke else trail.position(ev.ToolsLoaded)
    if revoke is None:
        text = "No revoke is on record."
    elif revoke.state != "confirmed":
        state = "unknown" if revoke.state in ("attempted", "unknown") else "open"
        text = f"Its revoke, {revoke.id}, is {revoke.state}" + (f": {revoke.reason}." if revoke.reason else ".")
    else:
        state, text = "withdrawn", f"{revoke.actor} had it revoked by {revoke.id}."
        later = [
            op
            for op in task.operations.values()
            if op.tool == name and not op.revokes and op.state == "confirmed" and op.claimed_n > revoke.claimed_n
        ]
        if later:
            state, text = "open", f"{text} Yet {memory.named(later)} succeeded after that."
            events = [*events, *(op.claimed_n for op in later)]
    if state != "withdrawn":
        text += f" Who can revoke it: {reach.revoked_by or 'not declared'}."
    offered = name in task.reach and reach.revoke and state == "open" and (revoke is None or revoke.state != "intended")
    return Access(
        subject=f"{name} ({reach.resource})" if reach.resource else name,
        state=state,
        text=text,
        commands=[f"deadreckon revoke {task.id} {name}"] if offered else [],
        events=events,
    )


_CAUSES: dict[str, type[ev.Body]] = {"held": ev.TaskHeld, "workspace": ev.WorkspaceQuestioned, "failure": ev.TaskFailed}


def _needs(trail: Trail, now: float, changes: list[Change], access: list[Access]) -> Iterator[Need]:
    task = trail.task
    items = inbox.items(task, now)
    for item in items:
        cause = _CAUSES.get(item.kind)
        events = trail.events_of[item.op] if item.op else trail.position(cause) if cause else [task.n]
        yield Need(
            kind=item.kind, op=item.op, text=item.text, evidence=item.evidence, commands=item.commands, events=events
        )
    asked = {item.op for item in items}
    for op in task.open.values():
        if op.id not in asked and (need := _unattended(trail, op)) is not None:
            yield need
    for change in changes:
        if change.standing == "exposed":
            yield Need(kind="secret", text=f"Rotate the {change.resource}. {change.text}", events=change.events)
    if trail.awaited is not None and task.lease is None:
        text, events = "The files of the rewind are not back yet.", [trail.awaited.event.envelope.n]
        yield Need(kind="files", text=text, commands=[f"deadreckon resume {task.id}"], events=events)
    left = [change for change in changes if change.op and change.remains]
    if task.withdrawal is None:
        outlived = {op for rewind in trail.rewinds for op in rewind.outlived}
        if left := [change for change in left if change.op in outlived]:
            yield _undecided(task, "rewind", left, [rewind.event.envelope.n for rewind in trail.rewinds])
        return
    stop = trail.withdrawals[-1][0]
    if left:
        yield _undecided(task, "stop", left, [stop])
    if still := [each for each in access if each.state == "open"]:
        text = f"The stop did not withdraw: {'; '.join(each.subject for each in still)}."
        yield Need(kind="access", text=text, commands=[c for each in still for c in each.commands], events=[stop])


def _undecided(task: Task, reset: str, left: list[Change], events: list[int]) -> Need:
    ops = memory.named([task.operations[str(change.op)] for change in left])
    commands = [command for change in left if change.standing == "stands" for command in change.commands]
    text = f"The {reset} did not reverse {ops}. Keep each, or follow its route."
    return Need(kind="changes", text=text, commands=commands, events=events)


def _unattended(trail: Trail, op: Operation) -> Need | None:
    """What the inbox leaves out, and no worker will settle."""
    task, events = trail.task, trail.events_of[op.id]
    if op.state == "unknown" and op.external and (op.doubt_accepted or op.halted):
        text = f"{op.id} ({op.title}) is still unknown. The task does not wait for it."
        command = f'deadreckon resolve {op.owner or task.id} {op.id} --as happened|not-happened --note "..."'
        return Need(kind="doubt", op=op.id, text=text, commands=[command], events=events)
    if task.lease is None and task.setup.pool is None and (op.by_person or op.state == "unknown"):
        text = f"{op.id} ({op.title}) is {op.state}, and no worker has the task."
        return Need(kind="worker", op=op.id, text=text, commands=[f"deadreckon resume {task.id}"], events=events)
    return None


def _gaps(trail: Trail) -> Iterator[str]:
    task = trail.task
    if task.erasure is not None and isinstance(erased := task.erasure.body, ev.TaskErased):
        yield (
            f"Event {task.n} erased the task. It had taken {erased.outside_actions} outside actions, "
            f"{erased.unknown} of them unknown, and the erasure reversed none."
        )
    if task.origin is not None:
        yield f"It is a fork of {task.origin.task}, whose report has that task's secrets, revokes and later actions."
    if task.foreign is not None:
        yield f"{task.foreign} is from a later release, and this report leaves out what it says."
    if task.strays:
        yield f"The log is broken after event {task.n}. What lies past the break is left out."
    for n in trail.position(ev.ChainRepaired):
        yield f"Event {n} repaired a break in the log, which may hide an action."
    for n in trail.position(ev.TaskHeld):
        yield f"The log came back from a backup at event {n}, and lacks what the task did after the backup."
