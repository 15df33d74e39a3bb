"""The part of the fold in which a lease begins and ends. The reconciler decides when its holder is gone."""

from deadreckon.projections.state import operation
from deadreckon.projections.state.fold.ledger import index
from deadreckon.projections.state.task import Lease, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event

Events = (
    ev.LeaseAcquired
    | ev.LeaseRegained
    | ev.LeaseReleased
    | ev.LeaseExpired
    | ev.WorkerEnded
    | ev.RecoveryFinished
    | ev.PhasesRecorded
    | ev.TaskStalled
)


def evolve(task: Task, body: Events, event: Event) -> None:
    leases = task.leases
    match body:
        case ev.LeaseAcquired():
            leases.current = Lease(body.epoch, body.worker, body.ready, body.program, body.follows_path, task.chain.n)
            leases.epoch, leases.released, leases.lapsed = body.epoch, False, None
            leases.last_worker, leases.stall = body.worker, None
            if body.program:
                task.program.command, task.program.on_demand, task.program.left = body.command, body.on_demand, None
                task.program.left_open, task.program.unloaded = False, None
        case ev.LeaseRegained():
            leases.current, leases.lapsed = leases.lapsed, None
        case ev.LeaseReleased():
            leases.lapsed, leases.released = None, True
            task.program.unloaded, task.program.deaths = body.unloaded, 0
            end_lease(task, event.at)
        case ev.LeaseExpired():
            leases.lapsed = leases.current if leases.current and leases.current.program else None
            leases.released = False
            task.program.deaths += task.setup.program is not None
            end_lease(task, event.at)
            for op in (*task.ledger.active.values(), *task.ledger.watched.values(), *task.ledger.unverified.values()):
                if op.order == "lookup":
                    op.order, op.lookups_cut_off = None, op.lookups_cut_off + 1
            for op in task.ledger.unverified.values() if task.program.on_demand else ():
                op.unsure_n = op.unsure_n or task.chain.n  # a proxy answers only after that check
                index(task, op)
        case ev.WorkerEnded():
            _end_attempts_of(task, body.worker, event)
        case ev.RecoveryFinished() if leases.current is not None:
            leases.current.ready, leases.recovery_wanted, leases.stall = True, False, None
            if task.step_has_workspace:  # a resume came meanwhile, and had nothing to bring back
                task.files.choice = None
            elif task.has_access(body.epoch):  # else the workspace was left as it was
                task.files.foretold = None
                task.files.uncommitted.clear()
                task.program.steps_under_way.clear()
        case ev.PhasesRecorded() if leases.current is not None:
            leases.current.pending = None  # its recovery has failed, or is made again
        case ev.TaskStalled():
            leases.stall = body


def end_lease(task: Task, at: float) -> None:
    leases = task.leases
    if leases.current is not None:
        leases.ended_at = at
    if leases.withdrawal is not None and leases.withdrawal.last_access_at is None:
        leases.withdrawal.last_access_at = at
    leases.current = leases.stall = None


def _end_attempts_of(task: Task, worker: str, event: Event) -> None:
    for op in list(task.ledger.active.values()):
        for attempt in op.attempts:
            if attempt.worker == worker and attempt.over_at is None:
                operation.note_over(op, attempt, event.at, event.envelope.clock)
        index(task, op)
