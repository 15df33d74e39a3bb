"""The part of the fold that follows a command which `wrap` runs."""

from deadreckon.projections.decide import replays
from deadreckon.projections.state import unheard
from deadreckon.projections.state.fold.ledger import move_pointer
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.state.wrapping import Conversation, Route
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.gateway import Write

Events = ev.ReplyReplayed | ev.ConversationKept


def evolve(task: Task, body: Events, event: Event) -> None:
    op = task.ledger.operations[body.op]
    if isinstance(body, ev.ConversationKept):
        _take_conversation(task, op, body)
        move_pointer(task, body.snapshot, event.at)
    elif op.write is not None:
        op.missed = False
        _route(task, op.write).unmatched.pop(op.id, None)


def _take_conversation(task: Task, run: Operation, body: ev.ConversationKept) -> None:
    conversation = task.wrapping.conversation = task.wrapping.conversation or Conversation(body.session)
    for piece in body.pieces:
        earlier = conversation.files.setdefault(piece.file, [])
        earlier[0 if piece.is_first else len(earlier) :] = [piece.blob]
    task.memory.unread = [each for each in task.memory.unread if each.n > body.told]
    if unread := [each for each in task.mail.pop("", ()) if each.n > body.told]:
        task.mail[""] = unread
    if run.repeat_of:
        unheard.forget_repeated(task, run)
    run.repeat_of = body.repeat_of


def _route(task: Task, write: Write) -> Route:
    return task.wrapping.routes.setdefault(replays.route_of(write), Route())


def follow(task: Task, body: ev.Body) -> None:
    """After the other parts have folded the event."""
    if (op := task.ledger.operations.get(getattr(body, "op", ""))) is None:
        return
    if isinstance(body, ev.CallIntended):
        task.wrapping.runs.append(op)
    if not task.setup.starts_anew:
        return
    match body, op.write:
        case ev.AttemptStarted(), None:
            _begin_anew(task)
        case ev.AttemptStarted(), Write() as write:
            _route(task, write).unmatched.pop(op.id, None)
        case ev.ReplyMissed() | ev.OperationUnknown(), Write() as write:  # its retry is the same write
            _route(task, write).unmatched[op.id] = op
        case ev.RequestIntended(instead_of=str(earlier)), Write() as write:
            op.repeats = earlier
            _route(task, write).questions.append(op)


def _begin_anew(task: Task) -> None:
    for route in task.wrapping.routes.values():
        route.unmatched.clear()
    for op in task.ledger.operations.values():
        if op.write is not None and op.attempts:
            _route(task, op.write).unmatched[op.id] = op
