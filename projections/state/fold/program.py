"""The part of the fold that follows a task's own loop: its calls, its steps, and the path that they make."""

from deadreckon.projections.state.fold.ledger import add, halt, move_pointer
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event

Events = ev.StepStarted | ev.StepFailed | ev.PathLeft | ev.PathClosed | ev.ProgramFinished


def take_call(task: Task, body: ev.CallIntended, event: Event) -> None:
    turn = task.memory.turns or None
    op = Operation(body.op, body.key, body.tool, body.args, task.owner, event.at, turn, body.repeat_of)
    op.name, op.digest, op.guarded = body.name, body.digest, body.guarded
    add(task, op)
    task.program.calls[body.name] = op
    task.life.drop_answer()


def take_step(task: Task, body: ev.StepRecorded, event: Event) -> None:
    task.program.steps[body.name], task.leases.stall = body, None
    task.life.drop_answer()
    task.program.positions[body.name] = task.chain.n
    _end_step(task, body)
    if body.kind == "step" and task.leases.current is not None and task.leases.current.follows_path:
        task.program.path[task.chain.n] = body.name
    if body.kind == "turn":
        task.memory.turns, task.memory.asking.unpriced = task.memory.turns + 1, body.usage.cost is None
    task.memory.spent += body.usage
    move_pointer(task, body.snapshot, event.at)


def _end_step(task: Task, body: ev.StepRecorded | ev.StepFailed) -> None:
    task.program.steps_under_way.pop(body.name, None)
    for n in body.covers:
        task.program.path.pop(n, None)


def evolve(task: Task, body: Events, event: Event) -> None:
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
    if isinstance(body, ev.PathClosed):
        program.left_open = body.left_open
        move_pointer(task, body.snapshot, event.at)
    elif isinstance(body, ev.ProgramFinished):
        task.life.finish(body.answer)
        for op in [op for op in task.ledger.open.values() if op.state == "intended" and not op.by_person]:
            halt(task, op, "the program finished without it", event.at, event.envelope.actor)


def forget_failure(task: Task, name: str | None) -> None:
    """What ended a block is tried anew by the next. Its steps may be mended, so only its calls stay on the path."""
    program = task.program
    program.failures.clear()
    program.steps_under_way = dict.fromkeys(program.steps_under_way, True)
    if (failed := task.program.calls.get(name or "")) is not None and failed.state in ("failed", "cancelled"):
        del task.program.calls[name or ""]
    program.path = {n: each for n, each in program.path.items() if each in task.program.calls}
