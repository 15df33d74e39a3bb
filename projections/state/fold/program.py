"""The part of the fold that follows a task's own loop: its calls, its steps, and the path that they make."""

from deadreckon.projections.state.fold.ledger import add, halt, move_pointer, take_mail
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task, Wait
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Payload

Events = ev.StepStarted | ev.StepFailed | ev.WaitStarted | ev.PathLeft | ev.PathClosed | ev.ProgramFinished


def take_call(task: Task, body: ev.CallIntended, event: Event) -> None:
    turn = task.memory.turns or None
    op = Operation(body.op, body.key, body.tool, body.args, task.owner, event.at, turn, body.repeat_of)
    op.name, op.digest, op.guarded, op.batch = body.name, body.digest, body.guarded, body.batch
    op.epoch = task.leases.epoch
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


def end_wait(task: Task, body: ev.WaitEnded, event: Event) -> None:
    """From here on it is a step like any other."""
    wait = task.program.ended_waits[body.name] = task.program.waits.pop(body.name)
    wait.timed_out = body.timed_out
    if wait.terms.topic is not None and not body.timed_out:
        wait.mail = take_mail(task, wait.terms.topic)
    elif wait.terms.child is not None and not body.timed_out:
        wait.news = task.family.children[wait.terms.child].news
    value = wait.mail.content if wait.mail else wait.news and wait.news.answer
    take_step(task, ev.StepRecorded(body.name, "step", value or Payload(), began=wait.n), event)


def _forget_wait(task: Task, name: str) -> None:
    """The program never got what it waited for, so a message that was taken for it is there for the next wait."""
    program = task.program
    program.waits.pop(name, None)
    if (wait := program.ended_waits.pop(name, None)) is None:
        return
    del program.steps[name]
    program.path.pop(program.positions.pop(name), None)
    if wait.mail is not None and wait.terms.topic is not None:
        task.mail[wait.terms.topic] = sorted([wait.mail, *task.mail.get(wait.terms.topic, ())], key=lambda each: each.n)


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
            _forget_wait(task, body.name)
        case ev.WaitStarted():
            program.waits[body.name] = Wait(task.chain.n, body)
            task.life.drop_answer()
        case ev.PathLeft():
            program.left = body
        case ev.PathClosed() | ev.ProgramFinished():
            program.path.clear()
            program.steps_under_way.clear()
            program.waits.clear()
    if isinstance(body, ev.PathClosed):
        program.left_open = body.left_open
        move_pointer(task, body.snapshot, event.at)
    elif isinstance(body, ev.ProgramFinished):
        task.life.finish(body.answer)
        for op in [op for op in task.ledger.open.values() if op.state == "intended" and not op.by_person]:
            halt(task, op, "the program finished without it", event.at, event.envelope.actor)


def forget_failure(task: Task, names: list[str]) -> None:
    """What ended a block is tried anew by the next. Its steps may be mended, so only its calls stay on the path."""
    program = task.program
    program.failures.clear()
    program.steps_under_way = dict.fromkeys(program.steps_under_way, True)
    for name in names:
        # To make a batch anew of which a part has happened would repeat that part.
        if (failed := program.calls.get(name)) and failed.state in ("failed", "cancelled") and not failed.has_acted:
            del program.calls[name]
        if (wait := program.ended_waits.get(name)) is not None and wait.mail is None:
            _forget_wait(task, name)
    program.path = {n: each for n, each in program.path.items() if each in task.program.calls}
