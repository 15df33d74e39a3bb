"""The part of the fold that follows a task's children, and what a model is told of them."""

from deadreckon.projections.state import memory
from deadreckon.projections.state.family import Child, child_id
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Setup


def add(task: Task, op: Operation, setup: Setup | None) -> None:
    child = Child(child_id(task.id, op.key), op.id, setup, task.files.snapshot)
    task.family.children[child.id] = task.family.unfinished[child.id] = child
    if op.halted or any(said.by_person for said in task.memory.unread):
        stop_waiting(task)


def _tell(task: Task, child: Child, text: str) -> None:
    """The call that started it gets its result only now."""
    op = task.ledger.operations[child.op]
    if op.result_text is not None:
        return task.note(text)
    op.result_text, op.result_is_error, op.result_n = text, child.status in ("failed", "stopped"), task.chain.n
    task.memory.context_tokens += memory.tokens(text)
    return None


def stop_waiting(task: Task) -> None:
    """A person has stepped in, so the model does not wait for its children's answers."""
    for child in task.family.unfinished.values():
        if task.ledger.operations[child.op].result_text is None:
            _tell(task, child, f"The child {child.id} was started, and has not ended. A note follows when it does.")


def leave_stopped(task: Task) -> None:
    """After a rewind, the model may not even know of them."""
    for child in task.family.unfinished.values():
        child.left_stopped = True
    task.family.unfinished.clear()


def take_news(task: Task, body: ev.ChildChanged, event: Event) -> None:
    child = task.family.children[body.child]
    # `stop --all` also reaches the failed children of a finished task, which nothing is going to continue.
    is_left = child.left_stopped or (child.has_ended and task.life.answer is not None and not task.life.stopped)
    before, child.news = child.news, body
    child.left_stopped = is_left and body.stopped_with_parent
    if not child.has_ended:
        task.family.unfinished[child.id] = child
        return
    is_first = task.family.unfinished.pop(child.id, None) is not None
    child.news_at = event.at if is_first else child.news_at
    if task.life.stage == "ending":  # it may have waited for this in order to close
        task.program.news_n = task.chain.n
    if task.setup.own_loop or not (is_first or (before and before.status != body.status)):
        return
    child.endings += ((task.chain.n, body.n),)
    _tell(task, child, memory.child_ending(task.ledger.operations[child.op], body))
    if task.life.stage == "ending" and task.life.answer is not None and is_first:
        task.life.drop_answer()  # it was given without this child's
