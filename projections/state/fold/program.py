"""The part of the fold that follows a task's own loop: its calls, its steps, and the path that they make."""

from deadreckon.projections.state.fold.ledger import add, halt, move_pointer
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev


def take_call(task: Task, body: ev.CallIntended, at: float) -> None:
    op = Operation(body.op, body.key, body.tool, body.args, task.owner, at, task.turns or None, body.repeat_of)
    op.name, op.digest, op.guarded = body.name, body.digest, body.guarded
    add(task, op)
    task.calls[body.name], task.answer, task.closed = op, None, False


def take_step(task: Task, body: ev.StepRecorded, at: float) -> None:
    task.steps[body.name], task.answer, task.closed, task.stall = body, None, False, None
    task.program.positions[body.name] = task.n
    _end_step(task, body)
    if body.kind == "step" and task.lease is not None and task.lease.follows_path:
        task.program.path[task.n] = body.name
    if body.kind == "turn":
        task.turns, task.asking.unpriced = task.turns + 1, body.usage.cost is None
    task.spent.add(body.usage)
    move_pointer(task, body.snapshot, at)


def _end_step(task: Task, body: ev.StepRecorded | ev.StepFailed) -> None:
    task.program.steps_under_way.pop(body.name, None)
    for n in body.covers:
        task.program.path.pop(n, None)


def evolve_program(
    task: Task,
    body: ev.StepStarted | ev.StepFailed | ev.PathLeft | ev.PathClosed | ev.ProgramFinished,
    at: float,
    actor: str,
) -> None:
    program = task.program
    match body:
        case ev.StepStarted():
            program.steps_under_way[body.name] = False
        case ev.StepFailed():
            program.failures.setdefault(body.name, []).append(body)
            _end_step(task, body)
        case ev.PathLeft():
            program.left = body
        case ev.PathClosed() | ev.ProgramFinished():
            program.path.clear()
            program.steps_under_way.clear()
    if isinstance(body, ev.ProgramFinished):
        task.answer = body.answer
        for op in [op for op in task.open.values() if op.state == "intended" and not op.by_person]:
            halt(task, op, "the program finished without it", at, actor)


def forget_failure(task: Task, name: str | None) -> None:
    """What ended a block is tried anew by the next. Its steps may be mended, so only its calls stay on the path."""
    program = task.program
    program.failures.clear()
    program.steps_under_way = dict.fromkeys(program.steps_under_way, True)
    if (failed := task.calls.get(name or "")) is not None and failed.state in ("failed", "cancelled"):
        del task.calls[name or ""]
    program.path = {n: each for n, each in program.path.items() if each in task.calls}
