"""What a command of a worker outside leads to: an event to append first, or what to tell it. Pure."""

from msgspec import Struct
from msgspec.structs import asdict

from deadreckon.errors import Busy, Forbidden, LeaseLost, Refused, Stopped, UsageError
from deadreckon.projections.decide import attempts, dispatch, program, reconciliation, status
from deadreckon.projections.decide.attempts import Outcome
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.values import Payload, as_time

_SOON_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 1.0
# A worker gets this long after a timeout to report it itself.
_GRACE_SECONDS = 5.0


class Carry(Struct, frozen=True):
    """Put this operation through the gate, which needs its arguments whole."""

    op: Operation


class Tell(Struct, frozen=True):
    """An instruction that still lacks the values which may lie in the store."""

    instruction: cmd.Instruction
    args: Payload | None = None
    value: Payload | None = None


def _is_of(worker: str, login: str) -> bool:
    return worker.startswith(subjects.outside_worker(login, ""))


def holds(task: Task, epoch: int, login: str) -> bool:
    return task.lease is not None and task.holds(epoch) and task.readable and _is_of(task.lease.worker, login)


def require_lease(task: Task, epoch: int, login: str) -> None:
    if not holds(task, epoch, login):
        raise LeaseLost(f"{task.id}: lease {epoch} is over, or is not this token's. Acquire the task again.")


def require_going(task: Task) -> None:
    if task.stopped or task.withdrawal is not None:
        raise Stopped(f"{task.id} was stopped. To let it go on: deadreckon send {task.id} TEXT")
    if task.failure is not None:
        raise Refused(f"{task.id} failed: {task.failure.reason}. Leave it, and acquire it again.")


def acquisition(task: Task, command: cmd.Acquire, worker: str, now: float) -> ev.Body | None:
    if not task.readable or task.hold is not None:
        raise Refused(f"{task.id}: {status.standing(task, now).reason}")
    if not task.setup.own_loop or task.setup.has_workspace:
        raise UsageError(f'{task.id} cannot be run from outside. Submit one with the model "program" and no workspace.')
    if command.request_id in task.requests:
        if task.lease is None or task.lease.worker != worker:
            raise LeaseLost(f"{task.id}: the lease that this request took is over. Use a new request_id.")
        return None
    if task.lease is not None:
        raise Busy(f"{task.lease.worker} has {task.id}. If it is dead, its lease ends within lease_seconds.")
    if worker == task.last_worker:  # the reconciler may still remember it as gone
        raise UsageError(f"{task.id}: the worker {command.worker} has had its lease. Give each run a new name.")
    if task.failure is not None or (task.unsettled and not task.recovery_wanted):
        return ev.TaskResumed()
    require_going(task)
    return ev.LeaseAcquired(task.epoch + 1, worker, program=True)


def checked_contract(command: cmd.Claim) -> Contract:
    contract = Contract(**asdict(command.contract))
    if contract.effect == "workspace" or contract.undo or command.reach.revoke:
        problem = "a worker outside can have no workspace, undo or revoke. Drop that, or use the Python client"
    elif contract.effect == "none" and (contract.key_ttl or contract.lookup):
        problem = 'a tool with the effect "none" is simply run again. Drop key_ttl and lookup'
    elif contract.settle_within is not None and not contract.lookup:
        problem = "settle_within says when an empty lookup can be believed. Add lookup, or drop it"
    elif contract.max_pause is not None and contract.settle_within is None:
        problem = "max_pause extends settle_within. Add that, or drop it"
    else:
        return contract
    raise UsageError(f"{command.tool}: {problem}.")


def _rival(task: Task, op: Operation) -> program.Obstacle | None:
    """We cannot tell which names a worker outside has come to, apart from those that its own lease brought."""
    return program.rival(task, op, lambda other: task.lease is not None and other.intended_n > task.lease.n)


def can_run(task: Task, command: cmd.Claim | cmd.Finish) -> dispatch.CanRun:
    """An intent that an earlier run left behind is attempted only if this run makes the same call."""
    name, tools = (command.name, (command.tool,)) if isinstance(command, cmd.Claim) else (None, ())
    offered = {*tools, *command.offers}
    return lambda op: (
        not op.by_person
        and op.tool in offered
        and (op.state != "intended" or (op.name == name and not _rival(task, op)))
    )


def _about(op: Operation, **terms: object) -> Tell:
    return Tell(cmd.Instruction(op=op.id, tool=op.tool, key=op.key, **terms), op.args)  # type: ignore[arg-type]


def _wait(reason: str, now: float, until: float | None = None) -> Tell:
    pause = _SOON_SECONDS if until is None else round(min(max(until - now, _SOON_SECONDS), _LONGEST_WAIT_SECONDS), 3)
    return Tell(cmd.Instruction("wait", reason=reason, retry_after=pause, until=as_time(until) if until else None))


def _under_way(task: Task, request: str, now: float) -> ev.Body | Tell | None:
    """Only the request that claimed an attempt is told to perform it, and only while there is time."""
    for op in task.in_flight:
        attempt = op.attempts[-1]
        left = attempt.started_at + attempt.contract.timeout - now
        if not task.holds(attempt.epoch):
            return _wait(f"{op.id} was cut off, and is about to be settled", now)
        if left < -_GRACE_SECONDS:
            return attempts.result(task, op, attempts.timed_out(attempt.contract.timeout, over=False), None, None)
        if op.claim_request == request and left > 0:
            return _about(op, do="perform", attempt=attempt.number, timeout=round(left, 3))
        return _wait(f"attempt {attempt.number} of {op.id} is under way, and has not been reported", now)
    return None


def _due(task: Task, command: cmd.Claim | cmd.Finish, now: float) -> ev.Body | Carry | Tell | dispatch.Idle:
    if (under_way := _under_way(task, command.request_id, now)) is not None:
        return under_way
    match action := dispatch.next_action(task, now, can_run(task, command)):
        case dispatch.Recover():
            return ev.RecoveryFinished(command.epoch, 0.0)
        case dispatch.Dispatch() if command.request_id in task.requests:
            raise Refused(f"{task.id}: this request_id has had its attempt. Ask again with a new one.")
        case dispatch.Dispatch():
            return Carry(action.ops[0])
        case dispatch.RunLookup(op=op):
            return _about(op, do="look_up", started=as_time(now), timeout=op.attempts[-1].contract.timeout)
        case dispatch.CarryDoubt(op=op):
            return ev.DoubtCarried(op.id)
        case dispatch.Close():
            return ev.ExchangeClosed(status.ending(task).status)
    return action if isinstance(action, dispatch.Idle) else dispatch.Idle()


def for_call(task: Task, op: Operation, command: cmd.Claim, now: float) -> ev.Body | Carry | Tell:
    if op.state == "confirmed":
        return Tell(cmd.Instruction("done", op.id), value=op.receipt)
    if op.state != "attempted":
        require_going(task)
    if op.id not in task.open:
        return Tell(cmd.Instruction("failed", op.id, reason=op.reason))
    if not isinstance(due := _due(task, command, now), dispatch.Idle):
        return due
    match obstacle := _rival(task, op) or program.obstacle(task, op, now, can_run(task, command)):
        case None:
            return _wait(due.reason or f"{op.id} is about to go on", now, due.until)
        case program.Obstacle(kind="verdict"):
            return _wait(f"{obstacle.op.id} may have happened, and {obstacle.reason}", now, obstacle.until)
        case program.Obstacle(kind="accepted"):
            return Tell(cmd.Instruction("doubt", obstacle.op.id, reason=obstacle.reason))
    reason = (
        obstacle.reason if obstacle.kind in ("approval", "rival") else f"it may have happened, and {obstacle.reason}"
    )
    return Tell(cmd.Instruction("ask_person", obstacle.op.id, obstacle.op.tool, reason=reason))


def for_ending(task: Task, command: cmd.Finish, answer: Payload, now: float) -> ev.Body | Carry | Tell:
    if not task.exchange_over and not task.in_flight:
        if command.error is not None:
            return ev.TaskFailed("program", command.error, command.call)
        if promised := program.promised(task):
            return Tell(cmd.Instruction("done", promised[0].id, reason="the task goes on until it is made or denied"))
        return ev.ProgramFinished(answer)
    if not isinstance(due := _due(task, command, now), dispatch.Idle):
        return due
    if task.closed and reconciliation.decide(task, now) is None:
        return Tell(cmd.Instruction("done"))
    return _wait("the last lookups are not done", now, reconciliation.next_timer(task, now))


def _attempted(task: Task, op_id: str) -> Operation:
    if (op := task.operations.get(op_id)) is None or not op.attempts:
        raise UsageError(f"{task.id} has made no attempt at {op_id}. Use the op that the instruction gave.")
    return op


def reported(task: Task, command: cmd.Report, login: str, receipt: Payload) -> ev.Body | None:
    """FENCED: only the lease that claimed the open attempt gives it a result."""
    op = _attempted(task, command.op)
    if command.attempt > len(op.attempts) or (attempt := op.attempts[command.attempt - 1]).epoch != command.epoch:
        raise UsageError(f"{task.id}: lease {command.epoch} did not claim attempt {command.attempt} of {op.id}")
    if not _is_of(attempt.worker, login):
        raise Forbidden(f"{task.id}: attempt {command.attempt} of {op.id} was not claimed with this token")
    if command.request_id in task.requests or attempt.outcome in ("succeeded", "refused"):
        return None
    if command.outcome == "timeout":
        outcome = attempts.timed_out(attempt.contract.timeout, over=False)
    else:
        outcome = Outcome(command.outcome, command.reason or "no reason given", command.retry_after)
    if holds(task, command.epoch, login) and op.state == "attempted" and attempt is op.attempts[-1]:
        return attempts.result(task, op, outcome, receipt, None)
    content = receipt if outcome.kind == "receipt" else Payload(outcome.value)
    return ev.EvidenceRecorded(op.id, attempt.number, outcome.kind, content) if outcome.over else None


def looked_up(task: Task, command: cmd.Found, receipts: tuple[Payload, ...], now: float) -> ev.LookupFinished | None:
    op = _attempted(task, command.op)
    if (command.receipts is None) == (command.error is None):
        raise UsageError("give either receipts, a list that may be empty, or the lookup's error")
    if command.request_id in task.requests:
        return None
    started = command.started.timestamp()
    if started > now + limits.CLOCK_SKEW_SECONDS:
        raise UsageError(f"{task.id}: no lookup of {op.id} began at that time. Send `started` as it was given.")
    if not command.receipts and (op.order != "lookup" or started < op.attempts[-1].started_at):
        return None  # it was settled or sent again meanwhile, and an empty answer says nothing of that
    found = len(command.receipts or ())
    return ev.LookupFinished(op.id, command.started, found, receipts, command.error, command.retry_after)


def leaving(task: Task, epoch: int, now: float) -> ev.Body:
    if task.stopped and isinstance(dispatch.next_action(task, now), dispatch.Close):
        return ev.ExchangeClosed(status.ending(task).status)
    return ev.LeaseReleased(epoch, dispatch.is_dormant(task, now))
