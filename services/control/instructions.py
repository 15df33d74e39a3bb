"""Puts what `advance` decides into the words of the protocol, and checks what a worker over NATS reports. Pure."""

from msgspec import Struct
from msgspec.structs import asdict

from deadreckon.errors import Busy, Forbidden, LeaseLost, Refused, Stopped, UsageError
from deadreckon.projections.decide import advance, attempts, calls, last_checks, reconciliation, status
from deadreckon.projections.decide.attempts import Outcome
from deadreckon.projections.decide.wants import Answer, Ending, Ready, Request, Result, Wants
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
    lease = task.leases.current
    return lease is not None and lease.epoch == epoch and task.readable and _is_of(lease.worker, login)


def require_lease(task: Task, epoch: int, login: str) -> None:
    if not holds(task, epoch, login):
        raise LeaseLost(f"{task.id}: lease {epoch} is over, or is not this token's. Acquire the task again.")


def raise_refusal(answer: Answer | None) -> None:
    match answer:
        case Answer(kind="invalid"):
            raise UsageError(answer.reason)
        case Answer(kind="task stopped"):
            raise Stopped(answer.reason)
        case Answer(kind="task failed"):
            raise Refused(f"{answer.reason}. Leave it, and acquire it again.")


def acquisition(task: Task, command: cmd.Acquire, worker: str, now: float) -> ev.Body | None:
    if not task.readable or task.chain.hold is not None:
        raise Refused(f"{task.id}: {status.standing(task, now).reason}")
    if not task.setup.run_by_user or task.setup.has_workspace:
        raise UsageError(f'{task.id} cannot be run from outside. Submit one with the model "program" and no workspace.')
    if command.request_id in task.chain.requests:
        if task.leases.current is None or task.leases.current.worker != worker:
            raise LeaseLost(f"{task.id}: the lease that this request took is over. Use a new request_id.")
        return None
    if task.leases.current is not None:
        raise Busy(f"{task.leases.current.worker} has {task.id}. If it is dead, its lease ends within lease_seconds.")
    if worker == task.leases.last_worker:  # the reconciler may still remember it as gone
        raise UsageError(f"{task.id}: the worker {command.worker} has had its lease. Give each run a new name.")
    if task.life.failure is not None or (task.ledger.unsettled and not task.leases.recovery_wanted):
        return ev.TaskResumed()
    raise_refusal(calls.hindrance(task))
    return ev.LeaseAcquired(task.leases.epoch + 1, worker, program=True)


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


class RemoteRun(Struct, frozen=True):
    """A run as far as one command shows it."""

    task: Task
    command: cmd.Claim | cmd.Finish

    def has_tool(self, op: Operation) -> bool:
        called = isinstance(self.command, cmd.Claim) and op.tool == self.command.tool
        return not op.by_person and (called or op.tool in self.command.offers)

    def awaits(self, op: Operation) -> bool:
        return isinstance(self.command, cmd.Claim) and op.name == self.command.name

    def has_reached(self, op: Operation) -> bool:
        """We cannot tell, apart from the calls that its own lease brought."""
        return (lease := self.task.leases.current) is not None and op.intended_n > lease.n

    def missed_before(self, op: Operation) -> None:
        """It does not tell us its path."""

    @property
    def calls_at_once(self) -> int:
        return 1

    def advance(self, request: Request | None, now: float) -> Ready:
        return advance.advance(self.task, Wants(request, self), now)


def _about(op: Operation, **terms: object) -> Tell:
    return Tell(cmd.Instruction(op=op.id, tool=op.tool, key=op.key, **terms), op.args)  # type: ignore[arg-type]


def _look_up(op: Operation, now: float) -> Tell:
    return _about(op, do="look_up", started=as_time(now), timeout=op.attempts[-1].contract.timeout)


def _wait(reason: str, now: float, until: float | None = None) -> Tell:
    pause = _SOON_SECONDS if until is None else round(min(max(until - now, _SOON_SECONDS), _LONGEST_WAIT_SECONDS), 3)
    return Tell(cmd.Instruction("wait", reason=reason, retry_after=pause, until=as_time(until) if until else None))


def _under_way(task: Task, request: str, now: float) -> ev.Body | Tell | None:
    """Only the request that claimed an attempt is told to perform it, and only while there is time."""
    for op in task.ledger.in_flight:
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


def _due(task: Task, command: cmd.Claim | cmd.Finish, ready: Ready, now: float) -> ev.Body | Carry | Tell | None:
    if (under_way := _under_way(task, command.request_id, now)) is not None:
        return under_way
    if ready.recover:
        return ev.RecoveryFinished(command.epoch, 0.0)
    if ready.perform and command.request_id in task.chain.requests:
        raise Refused(f"{task.id}: this request_id has had its attempt. Ask again with a new one.")
    if (op := ready.look_up) is not None:
        return _look_up(op, now)
    return Carry(ready.perform[0]) if ready.perform else ready.append


def for_call(task: Task, op: Operation, command: cmd.Claim, now: float) -> ev.Body | Carry | Tell:
    ready = RemoteRun(task, command).advance(Result(op), now)
    raise_refusal(answer := ready.answer)
    if answer is not None and answer.kind == "done":
        return Tell(cmd.Instruction("done", op.id), value=op.receipt)
    if answer is not None and answer.kind == "failed":
        return Tell(cmd.Instruction("failed", op.id, reason=answer.reason))
    if (due := _due(task, command, ready, now)) is not None:
        return due
    if answer is None:
        return _wait(ready.reason or f"{op.id} is about to go on", now, ready.wake_at)
    about = answer.op or op
    if answer.kind == "verdict":
        return _wait(f"{about.id} may have happened, and {answer.reason}", now, answer.until)
    if answer.kind == "accepted":
        return Tell(cmd.Instruction("doubt", about.id, reason=answer.reason))
    reason = answer.reason if answer.kind in ("approval", "rival") else f"it may have happened, and {answer.reason}"
    return Tell(cmd.Instruction("ask_person", about.id, about.tool, reason=reason))


def for_ending(task: Task, command: cmd.Finish, answer: Payload, now: float) -> ev.Body | Carry | Tell:
    run = RemoteRun(task, command)
    error = ev.TaskFailed("program", command.error, command.call) if command.error else None
    ended = Ready() if task.ledger.in_flight else run.advance(Ending(answer, error), now)
    if ended.append is not None:
        return ended.append
    if (left := ended.answer) is not None:
        return Tell(cmd.Instruction("done", left.op.id if left.op else None, reason=left.reason))
    if (due := _due(task, command, run.advance(None, now), now)) is not None:
        return due
    if task.life.is_closed and reconciliation.decide(task, now) is None:
        owed = [(op, at) for op, at in last_checks.owed(task) if run.has_tool(op)]
        if checked := next((op for op, at in owed if at <= now), None):
            return _look_up(checked, now)
        return Tell(cmd.Instruction("done", until=as_time(min(at for _, at in owed)) if owed else None))
    return _wait("the last lookups are not done", now, reconciliation.next_timer(task, now))


def _attempted(task: Task, op_id: str) -> Operation:
    if (op := task.ledger.operations.get(op_id)) is None or not op.attempts:
        raise UsageError(f"{task.id} has made no attempt at {op_id}. Use the op that the instruction gave.")
    return op


def reported(task: Task, command: cmd.Report, login: str, receipt: Payload) -> ev.Body | None:
    """FENCED: only the lease that claimed the open attempt gives it a result."""
    op = _attempted(task, command.op)
    if command.attempt > len(op.attempts) or (attempt := op.attempts[command.attempt - 1]).epoch != command.epoch:
        raise UsageError(f"{task.id}: lease {command.epoch} did not claim attempt {command.attempt} of {op.id}")
    if not _is_of(attempt.worker, login):
        raise Forbidden(f"{task.id}: attempt {command.attempt} of {op.id} was not claimed with this token")
    if command.request_id in task.chain.requests or attempt.outcome in ("succeeded", "refused"):
        return None
    if command.outcome == "timeout":
        outcome = attempts.timed_out(attempt.contract.timeout, over=False)
    elif command.outcome == "already_done":
        outcome = Outcome("error", command.reason or "no reason given", already_done=True)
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
    if command.request_id in task.chain.requests:
        return None
    started = command.started.timestamp()
    if started > now + limits.CLOCK_SKEW_SECONDS:
        raise UsageError(f"{task.id}: no lookup of {op.id} began at that time. Send `started` as it was given.")
    is_wanted = op.order == "lookup" or op.id in task.ledger.unchecked
    if not command.receipts and (not is_wanted or started < op.attempts[-1].started_at):
        return None  # it was settled or sent again meanwhile, and an empty answer says nothing of that
    found = len(command.receipts or ())
    return ev.LookupFinished(op.id, command.started, found, receipts, command.error, command.retry_after)


def leaving(task: Task, epoch: int, now: float) -> ev.Body:
    if task.life.stopped and isinstance(closing := advance.pending_work(task, now).append, ev.ExchangeClosed):
        return closing
    return ev.LeaseReleased(epoch, advance.is_dormant(task, now))
