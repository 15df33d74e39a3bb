"""The part of the fold that begins and ends exchanges."""

from deadreckon.projections.decide import waits
from deadreckon.projections.state import memory
from deadreckon.projections.state.fold import children
from deadreckon.projections.state.fold.ledger import give_access_back, halt, move_pointer
from deadreckon.projections.state.fold.model import start_afresh
from deadreckon.projections.state.fold.program import forget_failure
from deadreckon.projections.state.task import Chain, Mail, Said, Task, Withdrawal
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.wording import noted

Events = (
    ev.TaskSubmitted
    | ev.TaskResumed
    | ev.MessageSent
    | ev.StopRequested
    | ev.TaskFailed
    | ev.ExchangeClosed
    | ev.TaskErased
)


def evolve(task: Task, body: Events, event: Event) -> None:
    match body:
        case ev.TaskSubmitted():
            task.owner, task.created_at, task.origin = event.envelope.actor, event.at, body.origin
            task.prompt, task.prompt_hash, task.setup = body.prompt, body.prompt_hash, body.setup
            task.program.args, task.occasion = body.args, body.occasion
            if body.origin is not None:
                task.life.move("fork begun")
            if body.lineage is not None:
                _inherit(task, body, body.lineage, event.at)
        case ev.TaskResumed():
            _resume(task, body)
        case ev.MessageSent():
            _take_message(task, body, event.at)
        case ev.StopRequested():
            _stop(task, body, event.at, event.envelope.actor)
        case ev.TaskFailed():
            task.life.fail(body)
            task.leases.stall = task.memory.outage = None
            if body.phase == "program":
                forget_failure(task, [body.call or "", *body.more_calls])
        case ev.ExchangeClosed():
            task.life.move("closed")
            task.family.first_closed_n = task.family.first_closed_n or task.chain.n
            task.leases.stall = task.memory.outage = None
            move_pointer(task, body.snapshot, event.at)
            for op in [op for op in task.ledger.active.values() if op.write is not None and op.state == "intended"]:
                halt(task, op, "no command sent it again", event.at, event.envelope.actor)
        case ev.TaskErased():
            chain, life = Chain(task.chain.n, task.chain.seq, task.chain.hash, messages=1), task.life.erase(event)
            task.become(Task(task.id, created_at=event.at, updated_at=event.at, chain=chain, life=life))
            if body.pruned is not None:
                task.owner, task.prompt_hash = body.pruned.owner, body.pruned.prompt_hash


def _inherit(task: Task, body: ev.TaskSubmitted, lineage: ev.Lineage, at: float) -> None:
    task.family.lineage, task.authority.policy = lineage, lineage.policy
    task.files.going_back = body.snapshot is not None
    move_pointer(task, body.snapshot, at)


def _take_message(task: Task, body: ev.MessageSent, at: float) -> None:
    if body.topic is not None or task.setup.own_loop:
        topic = body.topic or ""
        is_expected = task.setup.own_loop or topic in task.mail or waits.is_receiving(task, topic)
        task.mail.setdefault(topic, []).append(Mail(task.chain.n, at, body.text))
        if not is_expected:
            task.note(f'A message has come on the topic "{topic}". The tool receive gives it to you.')
    if body.topic is not None:
        return
    if not task.setup.own_loop:
        task.memory.unread.append(Said(task.chain.n, body.text, by_person=True))
        task.memory.context_tokens += memory.tokens(body.text.text)
        children.stop_waiting(task)
    if task.life.is_over:
        task.program.news_n = task.chain.n
    _begin_exchange(task)


def _begin_exchange(task: Task) -> None:
    task.life.begin_exchange()
    start_afresh(task)
    give_access_back(task)


def _resume(task: Task, body: ev.TaskResumed) -> None:
    if body.with_parent:
        _begin_exchange(task)
    task.program.deaths = 0
    if body.setup is not None:
        task.memory.outage = task.memory.outage if body.setup.model == task.setup.model else None
        task.setup, task.memory.only_grew, task.memory.asking.unpriced = body.setup, False, False
    if task.life.failure is not None or task.memory.asking.needs_person:  # a mere restart forgives nothing
        start_afresh(task)
    task.life.resume(keeps_failure=body.keeps_failure)
    task.files.question, task.files.choice = None, body.files or task.files.choice
    task.leases.want_recovery()
    for op in task.ledger.open.values():
        op.look_now = op.state == "unknown"


def _stop(task: Task, body: ev.StopRequested, at: float, actor: str) -> None:
    for job in task.ledger.running_jobs:
        job.stop_requested = job.stop_requested or body.scope == "all" or job.id == body.job
    if body.scope == "job":
        return
    leases = task.leases
    if body.scope == "all" and leases.withdrawal is None:
        last_access_at = None if leases.current else leases.ended_at
        leases.withdrawal = Withdrawal(leases.epoch, body.credential_seconds, last_access_at)
    by = f"with its parent, by {actor}" if body.with_parent else f"by {actor}"
    task.life.stop(noted(by, body.note), has_children_at_work=bool(task.family.unfinished))
    task.family.stop = task.chain.n, body
    task.family.followed_stop = body.with_parent or task.family.followed_stop
    children.stop_waiting(task)
    for op in list(task.ledger.open.values()):
        halt(task, op, f"{actor} stopped the task", at, actor)
