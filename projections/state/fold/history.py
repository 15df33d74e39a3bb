"""The part of the fold that takes a task back: a rewind, and a fork's inheritance."""

from msgspec.structs import replace

from deadreckon.projections.state import forking, memory, rewinding, unheard
from deadreckon.projections.state.fold import children, ledger
from deadreckon.projections.state.fold.model import start_afresh
from deadreckon.projections.state.task import Compaction, Moment, Said, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event


def _remember(task: Task, moment: Moment) -> None:
    task.memory.entries, task.memory.unread, task.memory.retold = moment.memory, moment.unread, moment.retold
    task.memory.compaction, task.ledger.batch = moment.compaction, []
    task.life.take_back(moment.answer)
    task.memory.context_tokens = sum(map(memory.entry_tokens, memory.conversation(task)))
    task.files.going_back = True
    task.leases.want_recovery()
    task.memory.only_grew, task.memory.outage = False, None
    start_afresh(task)


def _replies(task: Task) -> int:
    return sum(isinstance(entry, ev.ModelReplied) for entry in task.memory.entries)


def rewind(task: Task, body: ev.TaskRewound, event: Event) -> None:
    at, actor = event.at, event.envelope.actor
    moment, files_at = rewinding.recall(task, body.to), rewinding.files_position(task, body.to)
    for op in [op for op in task.ledger.open.values() if not op.by_person]:
        ledger.halt(task, op, f"{actor} rewound the task", at, actor)
    for job in task.ledger.running_jobs:
        job.stop_requested = True
    _remember(task, moment)
    children.leave_stopped(task)
    task.note(rewinding.note(task, body.to, body.below))
    unheard.miss(task, unheard.since(task, body.to))
    task.memory.rewound_n, task.memory.forgotten_turns = task.chain.n, task.memory.turns - _replies(task)
    task.leases.stall = task.files.question = task.files.foretold = None
    ledger.give_access_back(task)
    ledger.revise(task, "the task was rewound")
    if files_at is not None:
        task.files.git = task.files.git if task.files.git is not None and task.files.git[0] <= body.to else None
        task.files.choice = "restore"
        ledger.move_pointer(task, replace(task.files.snapshots[files_at].snapshot, stored_bytes=0), at)


def inherit(task: Task, body: ev.HistoryInherited, _: Event) -> None:
    task.memory.entries[body.start : body.start + len(body.memory)] = [
        entry.reply or Said(task.chain.n, entry.said, entry.by_person) for entry in body.memory
    ]
    task.ledger.operations |= {given.op: forking.inherited(given, task.chain.n) for given in body.operations}


def finish_fork(task: Task, body: ev.TaskForked, event: Event) -> None:
    for op in task.ledger.operations.values():
        ledger.index(task, op)
        ledger.count_op(task, op.id)
        if op.external:
            ledger.guard(task, op)
    read = task.memory.entries[: body.read]
    unread = [entry for entry in task.memory.entries[body.read :] if isinstance(entry, Said)]
    compaction = Compaction(body.keep_from, body.recap) if body.recap else None
    _remember(task, Moment(task.chain.n, read, body.read, unread, len(unread), compaction, body.answer, {}))
    task.memory.turns, task.ledger.last_op = _replies(task), max(task.ledger.last_op, body.last_op)
    unheard.miss(task, [op for op in task.ledger.operations.values() if op.missed])
    ledger.move_pointer(task, body.snapshot, event.at)
