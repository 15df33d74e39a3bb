"""The event that a command becomes. Pure: time and new keys are passed in."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from deadreckon.errors import NotFound, Refused, UsageError
from deadreckon.projections.decide import authority, setup_changes, status
from deadreckon.projections.state import batches, rewinding
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import envelope, limits
from deadreckon.schemas import events as ev
from deadreckon.schemas.addresses import recordable, split_model
from deadreckon.schemas.values import OWN_LOOP, Payload, Setup, as_time, problem_with
from deadreckon.schemas.wording import one_line


class Circumstances(NamedTuple):
    """What a decision needs besides the task and the command."""

    actor: str
    now: float
    new_key: str
    credential_seconds: float | None = None
    """How long the store's credentials last, if they expire."""
    descendants: Mapping[str, Task] = {}
    """For a rewind."""


def decide(task: Task, command: cmd.Command, given: Circumstances) -> ev.Body | None:
    """None means that the task is already as the command wants it."""
    if command.request_id in task.chain.requests:
        return None
    if task.life.erasure is not None and not (task.life.pruned and isinstance(command, cmd.Submit)):
        raise Refused(f"{task.id} was {task.life.removal}. Its id cannot be used again.")
    if task.life.stage == "forking" and not isinstance(command, cmd.Submit | cmd.Repair):
        raise Refused(f"{task.id}: {status.standing(task, given.now).reason}")
    if (refusal := approver_refusal(task, type(command), given.actor)) is not None:
        raise Refused(refusal)
    if isinstance(command, cmd.Resolve | cmd.UndoByHand | cmd.Release | cmd.Repair):
        require_reason(command.note)
    if isinstance(command, cmd.Resolve | cmd.Approve | cmd.Deny | cmd.Undo | cmd.UndoByHand):
        if command.op not in task.ledger.operations:
            raise NotFound(f"{task.id} has no operation {command.op}. See them with: deadreckon show {task.id}")
        return _about_operation(task, task.ledger.operations[command.op], command, given)
    return _about_task(task, command, given)


def require_reason(note: str) -> None:
    if not note.strip():
        raise UsageError("this rests on your word alone, and the note is blank. Say in it what you checked or did.")


def _about_task(task: Task, command: cmd.Command, given: Circumstances) -> ev.Body | None:
    match command:
        case cmd.Submit():
            return _submit(task, command)
        case cmd.Resume():
            return _resume(task, command)
        case cmd.Accept():
            if not task.authority.withheld and task.program.left is None:
                raise Refused(f"{task.id} has no change to accept. See: deadreckon show {task.id}")
            return ev.ChangeAccepted(command.note)
        case cmd.Send():
            return _send(task, command)
        case cmd.Stop():
            return _stop(task, command, given.credential_seconds)
        case cmd.Pin():
            return _pin(task, command)
        case cmd.Revoke():
            return _revoke(task, command, given.new_key)
        case cmd.Rewind():
            return _rewind(task, command, given.descendants, given.now)
        case cmd.Release():
            if task.chain.hold is None:
                raise Refused(f"{task.id} is not held; there is nothing to release")
            return ev.HoldReleased(command.note)
        case cmd.Repair():
            if not task.chain.strays:
                raise Refused(f"the log of {task.id} is whole; there is nothing to repair")
            return ev.ChainRepaired(command.note)
    raise AssertionError(command)


def _about_operation(task: Task, op: Operation, command: cmd.Command, given: Circumstances) -> ev.Body | None:
    match command:
        case cmd.Resolve():
            return _resolve(task, op, command)
        case cmd.Approve():
            return _approve(task, op, command, given.now)
        case cmd.Deny():
            return _deny(task, op, command)
        case cmd.Undo():
            return _undo(task, op, command, given.actor, given.new_key)
        case cmd.UndoByHand():
            return _undo_by_hand(task, op, command)
    raise AssertionError(command)


def _submit(task: Task, command: cmd.Submit) -> ev.TaskSubmitted:
    if task.life.pruned is not None:
        raise Refused(f"there was a task {task.id} already. It finished, and was pruned. Choose another id.")
    if task.exists:
        raise Refused(f"there is a task {task.id} already. Choose another id, or: deadreckon resume {task.id}")
    return submitted(command)


def submitted(command: cmd.Submit) -> ev.TaskSubmitted:
    if command.setup.sandbox is not None and command.setup.snapshots not in (None, "enabled"):
        raise UsageError("the sandbox needs snapshots enabled: the other modes run Git on what the agent has written")
    if command.setup.program is None and command.args:
        raise UsageError("args are for a registered program. Name it in the setup, as program.")
    if problem := problem_with(command.args):
        raise UsageError(f"the arguments cannot be stored: {problem}")
    args = None if command.setup.program is None else Payload(command.args)
    prompt_hash = envelope.digest(command.prompt.encode())
    return ev.TaskSubmitted(Payload(command.prompt), prompt_hash, checked(command.setup), args=args)


def _send(task: Task, command: cmd.Send) -> ev.MessageSent:
    if problem := problem_with(command.text):
        raise UsageError(f"the message cannot be stored: {problem}")
    if task.setup.program is not None and task.life.answer is not None and not task.life.stopped:
        raise Refused(f"{task.id} has finished, so it would never receive this. Start a new task.")
    if sum(map(len, task.mail.values())) >= limits.UNREAD_MESSAGES:
        raise Refused(f"{task.id} has {limits.UNREAD_MESSAGES} messages that it has not received, which is the limit")
    return ev.MessageSent(Payload(command.text), command.topic)


def checked(setup: Setup) -> Setup:
    if not setup.own_loop:
        split_model(setup.model)
    if setup.program is not None and not setup.own_loop:
        raise UsageError(f'the task of a program has the model "{OWN_LOOP}"')
    if setup.run_by_user and setup.pool is not None:
        raise UsageError("a task with its own loop runs where that loop does. A pool needs a @deadreckon.program.")
    if setup.workspace is not None and (setup.source is not None or not setup.workspace.startswith("/")):
        raise UsageError("give either a workspace, by its absolute path, or a source to copy, and not both")
    if len(msgspec.json.encode(setup)) > limits.SETUP_BYTES:
        raise UsageError(f"a task's setup may hold {limits.SETUP_BYTES} bytes")
    if problem := problem_with(setup.model_options):
        raise UsageError(f"model_options cannot be stored: {problem}")
    return msgspec.structs.replace(setup, source=setup.source and recordable(setup.source))


def source_in(task: Task, command: cmd.Command) -> str | None:
    """The source that this command gives the task, with any login that it holds."""
    if isinstance(command, cmd.Submit) and not task.exists:
        return command.setup.source
    if not isinstance(command, cmd.Resume):
        return None
    source = command.changes.get("source") or (command.setup and command.setup.source)
    return source if isinstance(source, str) else None


def _resume(task: Task, command: cmd.Resume) -> ev.TaskResumed:
    changes = msgspec.to_builtins(command.setup or {}) | command.changes
    try:
        setup = checked(setup_changes.merged(task.setup, changes)) if changes else task.setup
    except ValueError as error:
        raise UsageError(f"the task's options are not valid: {error}") from error
    if setup.has_workspace != task.setup.has_workspace:
        raise UsageError(f"{task.id} cannot gain or lose a workspace. Start a new task.")
    if (setup.own_loop, setup.program, setup.wrapped) != (task.setup.own_loop, task.setup.program, task.setup.wrapped):
        raise UsageError(f"{task.id} cannot change between our loop and a program's, or programs. Start a new task.")
    ended_itself = (
        setup.run_by_user and task.life.failure is not None and task.life.failure.phase in ("program", "limit")
    )
    keeps_failure = ended_itself and not command.by_program
    return ev.TaskResumed(setup if setup != task.setup else None, command.files, keeps_failure)


def approver_refusal(task: Task, kind: type, actor: str) -> str | None:
    is_decision = issubclass(kind, cmd.Accept | cmd.Release | cmd.Resolve | cmd.Approve | cmd.Deny | cmd.UndoByHand)
    if not is_decision or authority.may_approve(task.authority.policy, actor):
        return None
    named = ", ".join(task.authority.policy.approvers or ()) or "nobody"
    return f"{actor} may not decide for {task.id}. Its policy names as approvers: {named}."


def _stop(task: Task, command: cmd.Stop, credential_seconds: float | None) -> ev.StopRequested | None:
    if (command.scope == "job") != (command.job is not None):
        raise UsageError('name a job if the scope is "job", and only then')
    if command.job is not None:
        if command.job not in task.ledger.jobs:
            raise NotFound(f"{task.id} has no {command.job}. See its jobs with: deadreckon show {task.id}")
        needed = task.ledger.jobs[command.job].ended is None
    else:
        at_rest = task.life.stopped or (task.life.answer is not None and task.life.is_closed)
        at_rest = at_rest and all(child.status in status.FINISHED for child in task.family.unfinished.values())
        has_more_to_end = bool(task.ledger.running_jobs) or task.leases.withdrawal is None
        has_open_calls = any(not op.halted for op in task.ledger.open.values())
        needed = not at_rest or has_open_calls or (command.scope == "all" and has_more_to_end)
    seconds = credential_seconds if command.scope == "all" else None
    return ev.StopRequested(command.scope, command.job, command.note, seconds) if needed else None


def _fits_an_event(value: object) -> bool:
    return not problem_with(value) and len(msgspec.json.encode(value)) <= limits.INLINE_BYTES


def _resolve(task: Task, op: Operation, command: cmd.Resolve) -> ev.OperationResolved:
    if command.retry and command.verdict not in ("not-happened", "partly"):
        raise UsageError("--retry goes with --as not-happened or partly: only what did not happen is tried again")
    adds_to_record = (op.state == "failed" and op.external) or op.duplicates > op.duplicates_seen
    if op.state != "unknown" and not (adds_to_record and command.verdict == "happened"):
        because = f" ({op.reason})" if op.reason else ""
        raise Refused(f"{task.id}: {op.id} is {op.state}{because}, so there is nothing to resolve")
    _require_latest_attempt(task, op, command)
    receipt = None if command.receipt is None else Payload(command.receipt)
    if receipt is not None and (command.verdict != "happened" or not _fits_an_event(command.receipt)):
        raise UsageError(f"a receipt goes with --as happened, and is JSON of at most {limits.INLINE_BYTES} bytes")
    if op.receipt is not None and command.verdict != "happened":
        raise Refused(f"{task.id}: {op.id} has a receipt, so it happened: {op.receipt.text[:200]}")
    _check_items(task, op, command)
    if op.owner is not None and command.retry:
        raise Refused(f"{task.id}: {op.id} is inherited, and only {op.owner} may attempt it. Resolve it there.")
    if command.retry and task.life.stopped:
        raise Refused(f"{task.id} is stopped, and sends nothing. Continue it first: deadreckon send {task.id} TEXT")
    # Only a command can send a request again. And a model that was held is about to repeat its command itself.
    retry = command.retry and op.write is None and not (op.in_the_way or task.setup.wrapped)
    return ev.OperationResolved(op.id, command.verdict, command.note, retry, receipt, tuple(sorted({*command.items})))


def _require_latest_attempt(task: Task, op: Operation, command: cmd.Resolve) -> None:
    """What a person saw before an attempt says nothing about that attempt."""
    last = len(op.attempts)
    if command.attempt is None and op.was_retried and command.verdict in ("not-happened", "partly"):
        problem = "was tried again, and this verdict names no attempt"
    elif command.attempt not in (None, last):
        problem = f"is at attempt {last}, and this verdict is about attempt {command.attempt}"
    else:
        return
    raise Refused(f"{task.id}: {op.id} {problem}. Check the service again, then answer with --attempt {last}.")


def _check_items(task: Task, op: Operation, command: cmd.Resolve) -> None:
    subject, happened = f"{task.id}: {op.id}", op.done | {*command.items}
    if command.verdict != "partly":
        if command.items:
            raise UsageError("--items goes with --as partly")
        if command.verdict == "not-happened" and op.partly:
            raise Refused(f"{subject} did not fail as a whole. {batches.account(op)}. Say --as partly.")
    elif not op.size and (command.items or command.retry):
        raise UsageError(
            f"{subject} is no batch by its contract, so its rest cannot be sent. "
            "Drop --items and --retry, and say in the note what happened. The model gets the note."
        )
    elif op.size and not (happened and all(0 < item <= op.size for item in happened)):
        raise UsageError(f"{subject} has the items 1 to {op.size}. Name those that happened, as in --items 1,2")
    elif op.size and len(happened) == op.size:
        raise UsageError(f"{subject} has no other items than those. Say --as happened.")


def _awaits_answer(task: Task, op: Operation, now: float) -> bool:
    may_run = op.state == "intended" or (op.state == "unknown" and op.request is not None)
    return may_run and (op.request is not None or authority.lacks_approval(task, op, now) is not None)


def _as_decided(op: Operation) -> str:
    return f"{op.state} ({one_line(op.decisions[-1].text, 200)})" if op.decisions else op.state


def _approve(task: Task, op: Operation, command: cmd.Approve, now: float) -> ev.ApprovalGranted | None:
    if not _awaits_answer(task, op, now):
        if op.approval is not None and op.state != "cancelled":
            return None
        raise Refused(f"{task.id}: {op.id} is {_as_decided(op)} and waits for no approval")
    if forbidden := authority.lacks_permission(task, op):
        raise Refused(f"{task.id}: {forbidden}. Change the policy and resume the task, or deny {op.id}.")
    ttl = task.authority.policy.approval_ttl
    expires = as_time(now + min(command.expires_in or ttl, ttl))
    return ev.ApprovalGranted(op.id, task.authority.revision, expires, command.note)


def _deny(task: Task, op: Operation, command: cmd.Deny) -> ev.ApprovalDenied | None:
    if op.state == "cancelled":
        return None
    if op.state != "intended" and op.request is None:
        raise Refused(f"{task.id}: {op.id} is {_as_decided(op)}, so it is too late to deny it")
    return ev.ApprovalDenied(op.id, command.note)


def require_whole_record(task: Task, n: int) -> None:
    """Going back is safe only if the ledger knows all that was done since."""
    if not task.readable or task.chain.hold is not None:
        raise Refused(f"the record of {task.id} is not whole. See: deadreckon show {task.id}")
    if why := rewinding.objection(task, n):
        raise NotFound(f"{why}. See its positions with: deadreckon events {task.id}")


def _rewind(task: Task, command: cmd.Rewind, descendants: Mapping[str, Task], now: float) -> ev.TaskRewound:
    require_whole_record(task, command.to)
    if task.leases.current is not None or task.ledger.in_flight:
        jobs = " --all" if task.ledger.running_jobs else ""  # a pool's worker keeps the task for as long as they run
        raise Refused(f"a worker has {task.id}. Let it come to rest, or: deadreckon stop {task.id}{jobs}")
    if any(child.status not in status.FINISHED for child in task.family.unfinished.values()):
        raise Refused(f"{task.id} has a child at work. Let it end, or: deadreckon stop {task.id}")
    for below in descendants.values():
        if status.standing(below, now).status not in status.FINISHED or below.ledger.in_flight:
            raise Refused(f"{below.id}, below {task.id}, is at work. Let it end, or: deadreckon stop {below.id}")
    return ev.TaskRewound(command.to, command.note, rewinding.lines_of_descendants(task, command.to, descendants))


def _pin(task: Task, command: cmd.Pin) -> ev.SnapshotPinned | None:
    at = task.files.snapshot_position(command.at or task.chain.n)
    if at is None or (command.at or 0) > task.chain.n or task.files.snapshots[at].snapshot.git_only:
        raise NotFound(f"{task.id} has no snapshot as of event {command.at or task.chain.n}")
    if (kept := task.files.snapshots[at]).expired:
        raise Refused(f"{task.id}: the snapshot of event {at} has expired")
    return ev.SnapshotPinned(at, command.pinned, command.note) if kept.pinned != command.pinned else None


def _require_undoable(task: Task, op: Operation, flags: str = "") -> None:
    if op.state != "confirmed" or op.by_person:
        what = "an undo itself" if op.undoes else "a revoke" if op.revokes else op.state
        raise Refused(f"{task.id}: {op.id} is {what}. Only a confirmed action can be undone.")
    if op.starts_child:
        raise Refused(f"{task.id}: {op.id} only started a child. For what that did: deadreckon report {task.id}")
    if op.owner is not None:
        there = f"deadreckon undo {op.owner} {op.id}{flags}"
        raise Refused(f"{task.id}: {op.id} is inherited. Undo it where it was done: {there}")
    for earlier in task.ledger.open.values():
        if earlier.undoes == op.id:
            raise Refused(f"{task.id}: {op.id} has an undo already: {earlier.id}, which is {earlier.state}")


def _undo(task: Task, op: Operation, command: cmd.Undo, actor: str, key: str) -> ev.UndoRequested:
    _require_undoable(task, op)
    if op.undone_by is not None:
        raise Refused(f"{task.id}: {op.id} has an undo already: it was undone by {op.undone_by}")
    if op.tool not in task.authority.contracts or not task.authority.contracts[op.tool].undo:
        raise Refused(
            f"{task.id}: {op.tool} has no undo, so {op.id} must be reversed by hand. "
            f'Then say so: deadreckon undo {task.id} {op.id} --by-hand --note "..."'
        )
    if not authority.may_use(task.authority.policy, actor, op.tool):
        raise Refused(f"{task.id}: the policy does not let {actor} use {op.tool}")
    return ev.UndoRequested(task.ledger.op_id(), key, op.id, command.note)


def _undo_by_hand(task: Task, op: Operation, command: cmd.UndoByHand) -> ev.UndoneByHand | None:
    _require_undoable(task, op, " --by-hand")
    if not op.external:
        raise Refused(f"{task.id}: {op.id} changed nothing outside. To take files back: deadreckon rewind")
    return None if op.undone_by and not op.duplicates else ev.UndoneByHand(op.id, command.note)


def _revoke(task: Task, command: cmd.Revoke, key: str) -> ev.RevokeRequested:
    offering = [name for name, reach in task.authority.reach.items() if reach.revoke]
    if command.tool not in offering:
        raise Refused(f"{task.id}: {command.tool} has no revoke. Tools that do: {', '.join(offering) or 'none'}.")
    for earlier in task.ledger.open.values():
        if earlier.revokes and earlier.tool == command.tool:
            raise Refused(f"{task.id}: {command.tool} has a revoke already: {earlier.id}, which is {earlier.state}")
    return ev.RevokeRequested(task.ledger.op_id(), key, command.tool, command.note)
