"""`evolve`: how each event changes a task. It works in place, so that an event costs the same at any age."""

from collections.abc import Callable
from typing import Any, get_args

from deadreckon.projections.state import clocks, losses, rewinding
from deadreckon.projections.state.fold import (
    authority,
    children,
    exchange,
    files,
    history,
    leases,
    ledger,
    model,
    program,
    schedules,
    wrapping,
)
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event

Fold = Callable[[Task, Any, Event], None]

_UPKEEP = ev.CleanupStarted, ev.CleanupFinished
# What may let a registered program that is unloaded go on, apart from the end of one of its waits.
_NEWS = (
    *(ev.OperationEvent, ev.UndoRequested, ev.RevokeRequested, ev.StopRequested),
    *(ev.TaskResumed, ev.ChangeAccepted, ev.HoldReleased, ev.ChainRepaired),
)
_PROGRESS = ev.CallIntended, ev.OperationConfirmed, ev.OperationFailed, ev.StepRecorded, ev.WaitStarted, ev.WaitEnded
_FOLDS: dict[type[ev.Body], Fold] = {
    kind: part.evolve
    for part in (authority, exchange, files, leases, ledger, model, program, schedules, wrapping)
    for kind in get_args(part.Events)
} | {
    ev.ModelReplied: model.take_reply,
    ev.CallIntended: program.take_call,
    ev.StepRecorded: program.take_step,
    ev.WaitEnded: program.end_wait,
    ev.ChildChanged: children.take_news,
    ev.TaskRewound: history.rewind,
    ev.HistoryInherited: history.inherit,
    ev.TaskForked: history.finish_fork,
    ev.TaskHeld: losses.take_hold,
    ev.HoldReleased: losses.release_hold,
}


def evolve(task: Task, event: Event) -> None:
    body, header = event.body, event.envelope
    assert body is not None
    clocks.observe(task, event.at, header.clock)
    if not isinstance(body, _UPKEEP):
        task.updated_at = event.at
    if header.request is not None:
        task.chain.requests.add(header.request)
    if isinstance(body, ev.AttemptStarted):
        task.ledger.operations[body.op].claim_request = header.request
    if isinstance(body, ev.OperationEvent) and body.op in task.ledger.lost:
        losses.evolve_stand_in(task, body, event.at, header.actor)
    elif isinstance(body, ev.OperationEvent):
        ledger.evolve_operation(task, body, event.at, header.actor, header.clock)
    elif (fold := _FOLDS.get(type(body))) is not None:
        fold(task, body, event)
    if task.schedules is not None and isinstance(body, ev.TaskHeld | ev.ChainRepaired):
        schedules.doubt(task.schedules, event.at)
    if task.setup.wrapped is not None:
        wrapping.follow(task, body)
    if task.setup.program is not None:
        task.program.news_n = task.chain.n if isinstance(body, _NEWS) else task.program.news_n
        is_progress = isinstance(body, _PROGRESS) or (isinstance(body, ev.AttemptStarted) and body.attempt == 1)
        task.program.deaths = 0 if is_progress else task.program.deaths
    elif task.life.stage != "forking" and not task.setup.own_loop:
        rewinding.keep_moment(task)
