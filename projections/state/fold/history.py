"""The part of the fold that takes a task back: a rewind, and a fork's inheritance."""

from msgspec.structs import replace

from deadreckon.projections.state import forking, memory, rewinding
from deadreckon.projections.state.fold.ledger import (
    count_op,
    give_access_back,
    guard,
    halt,
    index,
    move_pointer,
    revise,
)
from deadreckon.projections.state.fold.model import start_afresh
from deadreckon.projections.state.task import Compaction, Moment, Said, Task
from deadreckon.schemas import events as ev


def _remember(task: Task, moment: Moment) -> None:
    task.memory, task.unread, task.retold = moment.memory, moment.unread, moment.retold
    task.compaction, task.answer, task.batch = moment.compaction, moment.answer, []
    task.context_tokens = sum(map(memory.entry_tokens, memory.conversation(task)))
    task.paused, task.recovery_wanted, task.going_back = True, True, True
    task.only_grew, task.outage = False, None
    start_afresh(task)


def _replies(task: Task) -> int:
    return sum(isinstance(entry, ev.ModelReplied) for entry in task.memory)


def rewind(task: Task, body: ev.TaskRewound, at: float, actor: str) -> None:
    moment, files_at = rewinding.recall(task, body.to), rewinding.files_position(task, body.to)
    for op in [op for op in task.open.values() if not op.by_person]:
        halt(task, op, f"{actor} rewound the task", at, actor)
    for job in task.running_jobs:
        job.stop_requested = True
    _remember(task, moment)
    task.note(rewinding.note(task, body.to))
    task.rewound_n, task.forgotten_turns = task.n, task.turns - _replies(task)
    task.stopped, task.closed, task.failure, task.stall, task.question = False, False, None, None, None
    give_access_back(task)
    revise(task, "the task was rewound")
    if files_at is not None:
        task.git = task.git if task.git is not None and task.git[0] <= body.to else None
        task.files_choice = "restore"
        move_pointer(task, replace(task.snapshots[files_at].snapshot, stored_bytes=0), at)


def inherit(task: Task, body: ev.HistoryInherited) -> None:
    task.memory[body.start : body.start + len(body.memory)] = [
        entry.reply or Said(task.n, entry.said, entry.by_person) for entry in body.memory
    ]
    task.operations |= {given.op: forking.inherited(given, task.n) for given in body.operations}


def finish_fork(task: Task, body: ev.TaskForked, at: float) -> None:
    for op in task.operations.values():
        index(task, op)
        count_op(task, op.id)
        if op.external and not op.attempts[0].contract.repeatable:
            guard(task, op)
    unread = [entry for entry in task.memory[body.read :] if isinstance(entry, Said)]
    compaction = Compaction(body.keep_from, body.recap) if body.recap else None
    _remember(
        task, Moment(task.n, task.memory[: body.read], body.read, unread, len(unread), compaction, body.answer, {})
    )
    task.forking, task.turns, task.last_op = False, _replies(task), max(task.last_op, body.last_op)
    move_pointer(task, body.snapshot, at)
