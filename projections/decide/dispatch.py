"""What the lease holder does next, and whether an attempt may start."""

from collections.abc import Callable
from itertools import takewhile

from msgspec import Struct

from deadreckon.projections.decide import authority, reconciliation, settlement
from deadreckon.projections.decide.attempts import Meaning
from deadreckon.projections.decide.settlement import AskPerson, Confirm, Fail, LookUp, Resend, WaitUntil
from deadreckon.projections.state import clocks, forking, memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.values import Clock

SLEEP_TOOL = "sleep"
MAX_SLEEP_SECONDS = 366 * 86_400


class Recover(Struct, frozen=True):
    pass


class Dispatch(Struct, frozen=True):
    """Put these through `gate`. More than one only if they all just read."""

    ops: tuple[Operation, ...]


class RunLookup(Struct, frozen=True):
    op: Operation


class CarryDoubt(Struct, frozen=True):
    op: Operation


class AskModel(Struct, frozen=True):
    pass


class Close(Struct, frozen=True):
    pass


class Idle(Struct, frozen=True):
    until: float | None = None
    reason: str = ""


CanRun = Callable[[Operation], bool]
"""For a task with its own loop: whether the lease holder has what this operation needs."""

Action = Recover | Dispatch | RunLookup | CarryDoubt | AskModel | Close | Idle


def cannot_recover(task: Task) -> bool:
    failed = task.failure is not None and task.failure.phase not in ("model", "limit", "program")
    return failed or task.question is not None or task.hold is not None or not task.readable or not task.prompt_hash


def _without_program(task: Task) -> CanRun:
    """A worker that was given the program's tools settles what is open, and makes none of its calls."""
    has_tools = bool(task.setup.tools) and not (task.lease is not None and task.lease.program)
    return lambda op: has_tools and (op.state != "intended" or op.by_person)


def next_action(task: Task, now: float, can_run: CanRun | None = None) -> Action:
    if cannot_recover(task):
        return Idle()
    if task.recovery_wanted or (task.lease is not None and not task.lease.ready):
        return Recover()
    if task.in_flight:
        return Idle()
    can_run = can_run or (_without_program(task) if task.setup.own_loop else lambda _: True)
    steps = [(op, step) for op, step in reconciliation.steps(task, now) if can_run(op)]
    for op, step in steps:
        # The reconciler's clock may be ahead. A lookup that is early by ours counts for nothing, and is ordered anew.
        early = isinstance(step, WaitUntil) or (isinstance(step, AskPerson) and step.look_again_at is not None)
        if op.order == "lookup" and not early and not isinstance(step, Confirm | Fail):
            return RunLookup(op)
        # The order is checked again here: a key may have expired since the reconciler gave it.
        if op.order == "resend" and isinstance(step, Resend) and not authority.awaits_approval(task, op):
            return Dispatch((op,))
        if reconciliation.may_go_on(task, op, now):
            return CarryDoubt(op)
    undos = [op for op in task.active.values() if op.by_person and op.told is None and can_run(op)]
    if undos and not isinstance(action := _next_call(task, undos, now), Idle):
        return action
    if task.setup.own_loop and not task.exchange_over:
        calls = [op for op in task.active.values() if op.state == "intended" and can_run(op)]
        return _next_call(task, calls, now) if calls else Idle()
    if not task.exchange_over and not task.paused:
        pending = [op for op in task.batch if op.told is None]
        return _next_call(task, pending, now) if pending else _next_turn(task, now)
    if undos and undos[0].state == "intended":
        return _next_call(task, undos, now)
    unsettled = any(isinstance(step, LookUp) or op.id in task.watched for op, step in steps)
    if task.exchange_over and not task.closed and not (unsettled and task.answer is not None):
        return Close()
    return Idle()


def _next_turn(task: Task, now: float) -> AskModel | Idle:
    if task.asking.needs_person:
        return Idle()
    if (outage := task.outage) is not None and now < outage.until.timestamp():
        return Idle(outage.until.timestamp(), outage.reason)
    return AskModel()


def needs_worker(task: Task, now: float) -> bool:
    return task.lease is None and not isinstance(next_action(task, now), Idle)


def holding(task: Task) -> Operation | None:
    """The unknown outside action that keeps new ones from starting."""
    return next(
        (op for op in task.active.values() if op.state == "unknown" and op.external and not op.doubt_accepted), None
    )


def is_held(task: Task, op: Operation) -> bool:
    contract = task.contracts.get(op.tool)
    outside = contract is not None and contract.effect == "external"
    return outside and op.state == "intended" and not op.by_person and holding(task) is not None


def _sleeps(task: Task, op: Operation) -> bool:
    return op.tool == SLEEP_TOOL and not task.setup.own_loop


def _not_before(task: Task, op: Operation) -> tuple[float, str]:
    if op.attempts:
        return settlement.retry_at(op), f"{op.id} ({op.tool}) was refused, and backs off before the next attempt"
    seconds = op.args.value.get("seconds") if _sleeps(task, op) and isinstance(op.args.value, dict) else None
    if isinstance(seconds, int | float) and 0 < seconds <= MAX_SLEEP_SECONDS:
        earlier = takewhile(lambda other: other is not op, task.batch)
        return max([op.intended_at, *(other.changed_at for other in earlier)]) + seconds, f"{op.id} sleeps"
    return 0.0, ""


def _next_call(task: Task, pending: list[Operation], now: float) -> Dispatch | Idle:
    """Side effects run one at a time, in call order; neighbouring reads run side by side."""

    def ready(op: Operation) -> bool:
        waits = authority.awaits_approval(task, op) or is_held(task, op) or now < _not_before(task, op)[0]
        return op.state == "intended" and not waits

    def reads(op: Operation) -> bool:
        contract = task.contracts.get(op.tool)
        return contract is not None and contract.effect == "none" and not op.by_person and not _sleeps(task, op)

    first = pending[0]
    if ready(first):
        together = tuple(takewhile(lambda op: reads(op) and ready(op), pending[: limits.PARALLEL_READS]))
        return Dispatch(together or (first,))
    if authority.awaits_approval(task, first):
        # Put all of the turn's questions at once, so that a person need not come back for each.
        for op in pending[1:]:
            asks = op.state == "intended" and authority.lacks_approval(task, op, now) is not None
            if asks and not authority.awaits_approval(task, op):
                return Dispatch((op,))
    elif first.state == "intended" and not is_held(task, first):
        return Idle(*_not_before(task, first))
    return Idle()


def refusal(op: Operation, reason: str) -> ev.OperationEvent:
    """How to turn down an operation whose tool or arguments no longer fit."""
    if op.state == "intended":
        return ev.OperationCancelled(op.id, reason)
    return ev.ApprovalDenied(op.id, f"it cannot be sent again: {reason}")


def gate(
    task: Task, op: Operation, meaning: Meaning, epoch: int, now: float, clock: Clock, can_run: CanRun | None = None
) -> ev.OperationEvent | ev.ClockStepped | None:
    """The claim for the operation's next attempt, or what stands in its way. Every attempt passes through here."""
    if (op.attempts or op.approval) and clocks.is_news(task, clock):  # a key or an approval may be older than it seems
        return ev.ClockStepped()
    contract = reconciliation.contract_today(task, op)
    if contract is None or not _is_due(task, op, now, can_run):
        return None
    # A hold makes a call unknown that may never have come this far.
    if (op.state == "intended" or not op.claimed_n) and (earlier := _repeated(task, op, meaning)) is not None:
        if op.state != "intended":
            return refusal(op, memory.repeat_refusal(earlier))
        return ev.OperationCancelled(op.id, memory.repeat_refusal(earlier), repeats=earlier.id)
    if forbidden := authority.lacks_permission(task, op):
        if op.state == "intended" and op.approval is None and op.request is None:
            return ev.OperationCancelled(op.id, forbidden)
        return ev.ApprovalRequested(op.id, task.revision, forbidden, meaning.defaults)
    if unapproved := authority.lacks_approval(task, op, now):
        return ev.ApprovalRequested(op.id, task.revision, unapproved, meaning.defaults)
    first = Meaning(meaning.fingerprint) if op.attempts else meaning
    return ev.AttemptStarted(op.id, len(op.attempts) + 1, epoch, contract, *first)


def _is_due(task: Task, op: Operation, now: float, can_run: CanRun | None) -> bool:
    if task.in_flight:  # only its neighbours among a turn's reads can be
        return op.state == "intended" and task.readable and not authority.awaits_approval(task, op)
    action = next_action(task, now, can_run)
    return isinstance(action, Dispatch) and any(other is op for other in action.ops)


def _repeated(task: Task, op: Operation, meaning: Meaning) -> Operation | None:
    found = (twin for each in (meaning.fingerprint, *meaning.aliases) for twin in task.by_fingerprint.get(each, ()))
    twins = sorted((twin for twin in found if twin is not op), key=lambda twin: twin.claimed_n)
    if unknown := next((twin for twin in twins if twin.state == "unknown"), None):
        return unknown
    standing = [twin for twin in twins if twin.state == "confirmed" and twin.undone_by is None]
    # Naming the latest one means that a replay of this very call is caught in its turn.
    return standing[-1] if standing and op.guarded and op.repeat_of != standing[-1].id else None


def is_dormant(task: Task, now: float) -> bool:
    """Whether no service has anything to do until the next event."""
    quiet = next_action(task, now) == Idle() and not task.in_flight and not task.running_jobs
    quiet = quiet and not forking.open_doubts(task)
    return quiet and reconciliation.decide(task, now) is None and reconciliation.next_timer(task, now) is None
