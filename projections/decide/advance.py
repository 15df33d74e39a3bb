"""`advance`: the one decider for every holder of a lease. Our agent, a program and a worker over NATS only ask."""

from itertools import takewhile

from msgspec.structs import replace

from deadreckon.projections.decide import (
    authority,
    budget,
    calls,
    circles,
    gate,
    last_checks,
    programs,
    reconciliation,
    traffic,
    wants,
)
from deadreckon.projections.decide.settlement import AskPerson, Confirm, Fail, LookUp, Resend, Step, WaitUntil
from deadreckon.projections.decide.wants import NOTHING, Ready, Run, Wants
from deadreckon.projections.state import forking
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.values import shorten

_LAST_WRITE_SECONDS = 10.0


def advance(task: Task, wanted: Wants, now: float) -> Ready:
    run = wanted.run
    match request := wanted.request:
        case None:
            return _work(task, run, now)
        case wants.Claim():
            return Ready(gate.claim(task, request, now)) if _is_due(task, request.op, run, now) else NOTHING
        case wants.Connect():
            return traffic.connect(task, request)
        case wants.Send():
            return traffic.send(task, request, now)
        case wants.Turn():
            return _turn(task)
        case wants.Declare():
            return calls.declare(task, request)
        case wants.Call():
            return calls.record(task, request)
        case wants.Step():
            return calls.step(task, request)
        case wants.Wait():
            return calls.wait(task, request, now)
        case wants.Ending():
            return calls.end(task, request)
        case wants.Result(op=op):
            if (settled := calls.outcome(task, op)) is not None:
                return Ready(answer=settled)
            work = _work(task, run, now)
            # A program leaves when it hears of an obstacle, so what a person has asked for goes first.
            if any(each.by_person for each in (*work.perform, *task.ledger.in_flight)):
                return work
            return replace(work, answer=calls.obstacle(task, op, run, now))


def pending_work(task: Task, now: float) -> Ready:
    """What a worker would find to do, for those who only watch."""
    return _work(task, None, now)


def cannot_recover(task: Task) -> bool:
    failure = task.life.failure
    failed = failure is not None and failure.phase not in ("model", "limit", "program")
    return failed or bool(task.files.question or task.chain.hold) or not task.readable or not task.prompt_hash


def needs_worker(task: Task, now: float) -> bool:
    return task.leases.current is None and pending_work(task, now).has_work


def is_dormant(task: Task, now: float, unloaded: ev.Unloaded | None = None, checked: Operation | None = None) -> bool:
    """Whether no service has anything to do, once its lease has ended as `unloaded` or `checked` has been checked."""
    if task.setup.pool is not None and any(op is not checked for op, _ in last_checks.owed(task)):
        return False
    if task.setup.program and programs.next_run(task, unloaded or task.program.unloaded, now) != NOTHING:
        return False
    quiet = pending_work(task, now) == NOTHING and not task.ledger.in_flight and not task.ledger.running_jobs
    # A parent may be yet to hear of a child, which only the first time goes without saying.
    is_told = task.family.lineage is None or task.family.first_closed_n == task.chain.n
    quiet = quiet and not forking.open_doubts(task) and is_told and not task.family.unfinished
    return quiet and reconciliation.decide(task, now) is None and reconciliation.next_timer(task, now) is None


def _work(task: Task, run: Run | None, now: float) -> Ready:
    lease = task.leases.current
    if cannot_recover(task):
        return NOTHING
    if lease is None and task.setup.program is not None and run is None:
        return programs.next_run(task, task.program.unloaded, now)
    if lease is not None and lease.pending is not None:
        return _ahead_of_files(task, lease.pending, _due(task, run, now))
    if task.leases.recovery_wanted or (lease is not None and not lease.ready):
        return Ready(recover=True)
    return _due(task, run, now)


def _ahead_of_files(task: Task, pending: ev.WorkspacePending, due: Ready) -> Ready:
    """The part of what is due that needs no whole, committed tree. All else waits for the recovery.

    A lookup may read the workspace, and the tools and the policy may be among the files that are to come.
    """

    def only_reads(op: Operation) -> bool:
        contract = reconciliation.contract_today(task, op)
        return contract is not None and contract.effect == "none" and not contract.starts_child

    if pending.work == "snapshot" and (reads := tuple(takewhile(only_reads, due.perform))):
        return Ready(perform=reads)
    is_cut_off = isinstance(due.append, ev.OperationFailed) and not task.ledger.operations[due.append.op].connections
    return due if due.ask_model or is_cut_off else Ready(recover=True)


def _due(task: Task, run: Run | None, now: float) -> Ready:
    in_flight = task.calls_in_flight
    room = (run.calls_at_once if run else limits.CALLS_AT_ONCE) - len(in_flight)
    if in_flight and (room <= 0 or not all(_takes_company(task, op) for op in in_flight)):
        return NOTHING
    ready = _next_work(task, run, now)
    if not (in_flight or ready.perform[1:]):
        return ready
    company = gate.company(task, (in_flight or ready.perform)[0])
    # A doubt holds new calls until its resend has ended.
    in_doubt = any(op.in_doubt for op in in_flight)

    def may_join(op: Operation) -> bool:
        return gate.company(task, op) == company and (op.state == "unknown" or not in_doubt)

    return Ready(perform=tuple(takewhile(may_join, ready.perform))[:room])


def _takes_company(task: Task, op: Operation) -> bool:
    return task.holds(op.attempts[-1].epoch) and gate.company(task, op) is not None


def _next_work(task: Task, run: Run | None, now: float) -> Ready:
    """As if nothing were in flight."""
    ledger = task.ledger
    steps = [(op, step) for op, step in reconciliation.steps(task, now) if calls.can_run(task, op, run)]
    for op, step in steps:
        if (ready := _settle(task, op, step, now)).has_work:
            return ready
    asked_for = (op for op in ledger.active.values() if op.by_person and op.result_text is None)
    undos = [op for op in asked_for if calls.can_run(task, op, run)]
    if undos and (ready := _next_call(task, undos, now)).has_work:
        return ready
    if task.life.stage == "working":
        return _go_on(task, run, now)
    if undos and undos[0].state == "intended":
        return _next_call(task, undos, now)
    unsettled = any(isinstance(step, LookUp) or op.id in ledger.watched for op, step in steps)
    if task.life.stage == "ending" and not ((unsettled or task.family.unfinished) and task.life.answer is not None):
        return _close(task, now)
    return NOTHING


def _close(task: Task, now: float) -> Ready:
    """A job's write that is under way would be left unknown, so it gets a moment to be answered."""
    until = min((op.attempts[-1].started_at for op in task.ledger.in_flight), default=0.0) + _LAST_WRITE_SECONDS
    if task.ledger.in_flight and now < until:
        return Ready(wake_at=until, reason="a job's write is under way")
    return Ready(ev.ExchangeClosed(task.final_status))


def _settle(task: Task, op: Operation, step: Step, now: float) -> Ready:
    # The reconciler's clock may be ahead. A lookup that is early by ours counts for nothing, and is ordered anew.
    early = isinstance(step, WaitUntil) or (isinstance(step, AskPerson) and step.look_again_at is not None)
    if op.order == "lookup" and not early and not isinstance(step, Confirm | Fail):
        return Ready(look_up=op)
    # The order is checked again here: a key may have expired since the reconciler gave it.
    if op.order == "resend" and isinstance(step, Resend) and not authority.awaits_approval(task, op):
        return Ready(perform=(op,))
    # This is left to the lease's holder, whose recovery has ended the command and kept what it printed.
    if isinstance(step, Fail) and reconciliation.leaves_no_doubt(task, op):
        return Ready(ev.OperationFailed(op.id, step.evidence))
    return Ready(ev.DoubtCarried(op.id)) if reconciliation.may_go_on(task, op, now) else NOTHING


def _go_on(task: Task, run: Run | None, now: float) -> Ready:
    if task.setup.own_loop:
        made = [op for op in task.ledger.active.values() if op.state == "intended" and calls.can_run(task, op, run)]
        return _next_of_program(task, made, now)
    if reconciliation.awaited(task, now) is not None:
        return NOTHING
    if pending := [op for op in task.ledger.batch if op.result_text is None]:
        return _next_of_model(task, pending, now)
    if task.memory.asking.needs_person:
        return NOTHING
    if (outage := task.memory.outage) is not None and now < outage.until.timestamp():
        return Ready(wake_at=outage.until.timestamp(), reason=outage.reason)
    return Ready(ask_model=True)


def _next_of_program(task: Task, made: list[Operation], now: float) -> Ready:
    """It makes these side by side, so one that waits holds up no other. Those that a model chose keep their order."""
    of_models = [op for op in made if op.guarded]
    in_turn = {op.id for op in takewhile(lambda op: gate.is_free(task, op, now), of_models)}
    if free := [op for op in made if op.id in in_turn or (not op.guarded and gate.is_free(task, op, now))]:
        return _next_call(task, free, now)
    if of_models and (questions := _next_call(task, of_models, now)).has_work:
        return questions
    timed = (ready for op in made if (ready := _next_call(task, [op], now)).wake_at is not None)
    return min(timed, key=lambda ready: ready.wake_at or 0.0, default=NOTHING)


def _next_of_model(task: Task, pending: list[Operation], now: float) -> Ready:
    """The children that one reply starts work side by side, and its later calls wait for their answers."""
    to_come = [op for op in pending if op.state not in ("attempted", "confirmed")]
    if to_come and pending[0].state == "confirmed":
        contract = task.authority.contracts.get(to_come[0].tool)
        to_come = to_come if contract is not None and contract.starts_child else []
    return _next_call(task, to_come, now) if to_come else NOTHING


def _next_call(task: Task, pending: list[Operation], now: float) -> Ready:
    """In call order, with the neighbours that may run beside the first."""
    first = pending[0]
    if gate.is_free(task, first, now):
        company = gate.company(task, first)
        others = takewhile(lambda op: gate.company(task, op) == company and gate.is_free(task, op, now), pending[1:])
        return Ready(perform=(first, *others) if company else (first,))
    if authority.awaits_approval(task, first):
        # Put all of the turn's questions at once, so that a person need not come back for each.
        for op in pending[1:]:
            asks = op.state == "intended" and authority.lacks_approval(task, op, now) is not None
            if asks and not authority.awaits_approval(task, op):
                return Ready(perform=(op,))
    elif first.state == "intended" and gate.held_by(task, first) is None:
        wake_at, reason = gate.not_before(task, first)
        return Ready(wake_at=wake_at, reason=reason)
    return NOTHING


def _is_due(task: Task, op: Operation, run: Run | None, now: float) -> bool:
    """The holder is not believed: whatever it was told before, the operation must be due in this very state."""
    return any(other is op for other in _work(task, run, now).perform)


def _turn(task: Task) -> Ready:
    if reason := budget.gave_up(task):
        return Ready(ev.TaskFailed("model", shorten(reason)))
    if reason := budget.limit_reached(task):
        return Ready(ev.TaskFailed("limit", reason))
    return Ready(circled) if (circled := circles.notice(task)) else Ready(ask_model=True)
