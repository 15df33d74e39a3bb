"""The part of `advance` that answers a program: its named calls, its steps and its end."""

from collections.abc import Collection

from deadreckon.projections.decide import authority, budget, cases, gate, reconciliation, waits
from deadreckon.projections.decide.settlement import AskPerson, WaitUntil
from deadreckon.projections.decide.wants import NOTHING, Answer, Call, Declare, Ending, Ready, Run, Step, Wait
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.contracts import Contract, Reach
from deadreckon.schemas.values import Payload


def _invalid(task: Task, reason: str) -> Ready:
    return Ready(answer=Answer("invalid", f"{task.id}: {reason}"))


def hindrance(task: Task) -> Answer | None:
    """Why a program may begin nothing new."""
    if task.life.stopped or task.leases.withdrawal is not None:
        return Answer("task stopped", f"{task.id} was stopped. To let it go on: deadreckon send {task.id} TEXT")
    return Answer("task failed", f"{task.id} failed: {task.life.failure.reason}") if task.life.failure else None


def can_run(task: Task, op: Operation, run: Run | None) -> bool:
    """Whether the lease holder has what this operation needs, and may begin it."""
    if not task.setup.own_loop:
        return True
    is_new_call = op.state == "intended" and not op.by_person
    if run is None:  # a worker that was given the program's tools settles what is open, and makes none of its calls
        lease = task.leases.current
        return bool(task.setup.tools) and not (lease is not None and lease.program) and not is_new_call
    has_means = op.write is not None or run.has_tool(op)  # a request's lookup is in the policy
    return (not is_new_call or (run.awaits(op) and _detour(task, op, run) is None)) and has_means


def _promised(task: Task) -> list[Operation]:
    return [op for op in task.ledger.active.values() if authority.is_promised(op) and op.name is not None]


def _detour(task: Task, op: Operation, run: Run) -> Answer | None:
    """A sign that this run has gone another way than an earlier one, so that the call may repeat an action."""
    if op.state != "intended":
        return None
    for other in () if authority.is_promised(op) else _promised(task):
        if other.tool == op.tool and not run.has_reached(other):  # this may be the same action under a new name
            return Answer("rival", "is approved and not yet made" if other.approval else "waits for approval", other)
    acts_outside = (cases.contract_of(task, op) or Contract()).effect == "external"
    if acts_outside and (missed := run.missed_before(op)) is not None:
        return Answer("off path", f"this run came to {op.name!r} without {missed!r}, which an earlier run recorded", op)
    return None


def outcome(task: Task, op: Operation) -> Answer | None:
    """None while the call is open, and the task goes on."""
    if op.state == "confirmed":
        return Answer("done", op=op)
    if op.state == "attempted":
        return None
    return hindrance(task) or (None if op.id in task.ledger.open else Answer("failed", op.reason, op))


def obstacle(task: Task, call: Operation, run: Run | None, now: float) -> Answer | None:
    op = gate.held_by(task, call) or call
    if op.request is not None and authority.awaits_approval(task, op):
        return Answer("approval", op.request.reason, op)
    if op.state != "unknown" or (reconciliation.may_go_on(task, op, now) and can_run(task, op, run)):
        return _detour(task, call, run) if run else None
    if op.doubt_accepted:
        return Answer("accepted", "the task goes on with that doubt", op)
    step = reconciliation.step_for(task, op, now)
    if isinstance(step, AskPerson):
        return Answer("person", step.reason, op)
    if not can_run(task, op, run):
        return Answer("tool", f"this run has not offered the tool {op.tool}, which could settle it", op)
    if isinstance(step, WaitUntil):
        return Answer("verdict", step.reason, op, step.verdict_at or step.at)
    return _detour(task, call, run) if run else None


def record(task: Task, call: Call) -> Ready:
    if call.name in task.program.steps or call.name in task.program.waits:
        return _invalid(task, f"{call.name!r} names a recorded step. Give this call another name.")
    if (op := task.program.calls.get(call.name)) is None:
        if (hindered := hindrance(task)) is not None:
            return Ready(answer=hindered)
    elif (op.tool, op.digest) != (call.declare.tool, call.digest):
        return _invalid(
            task,
            f"the name {op.name!r} stands for {op.id}, {op.tool}({op.args.text[:300]}), and this call differs. "
            "Give another action another name. If an argument changes from run to run, get it from a recorded step.",
        )
    if (declared := declare(task, call.declare)) is not NOTHING or op is not None:
        return declared
    terms = call.name, call.declare.tool, call.args, call.digest, call.guarded, call.repeat_of, call.batch
    return Ready(ev.CallIntended(task.ledger.op_id(), call.key, *terms))


def _spare_tool(task: Task, in_use: Collection[str]) -> str | None:
    """The oldest one that nothing depends on. It is declared again at its next call."""
    needed = {op.tool for ops in (task.ledger.open, task.ledger.watched, task.ledger.unchecked) for op in ops.values()}
    return next((tool for tool in task.authority.contracts if tool not in needed and tool not in in_use), None)


def declare(task: Task, wanted: Declare) -> Ready:
    known, tool = task.authority, wanted.tool
    same_terms = (known.contracts.get(tool), known.reach.get(tool, Reach())) == (wanted.contract, wanted.reach)
    if same_terms and wanted.shape in (None, known.shapes.get(tool)):
        return NOTHING
    contracts = known.contracts | {tool: wanted.contract}
    if tool not in known.contracts and len(contracts) > limits.TOOLS_PER_TASK:
        if (spare := _spare_tool(task, wanted.in_use)) is None:
            return _invalid(task, f"{tool} is past the limit of {limits.TOOLS_PER_TASK} tools in use in one task")
        del contracts[spare]
    stated = known.reach | {tool: wanted.reach}
    reach = {name: each for name, each in stated.items() if name in contracts and each != Reach()}
    shapes = {name: each for name, each in (known.shapes | {tool: wanted.shape}).items() if name in contracts and each}
    return Ready(ev.ToolsLoaded(contracts, Payload([]), reach, shapes))


def step(task: Task, wanted: Step) -> Ready:
    if wanted.name in task.program.calls:
        return _invalid(task, f"{wanted.name!r} names a call. Give this step another name.")
    if wanted.name in task.program.steps:
        return Ready(answer=Answer("done"))
    if (hindered := hindrance(task)) is not None:
        return Ready(answer=hindered)
    if wanted.is_turn and (limit := budget.limit_reached(task)) is not None:
        return Ready(ev.TaskFailed("limit", limit))
    return Ready(answer=Answer("compute"))


def wait(task: Task, wanted: Wait, now: float) -> Ready:
    program = task.program
    if wanted.name in program.ended_waits:
        return Ready(answer=Answer("done"))
    if wanted.name in program.calls or wanted.name in program.steps:
        return _invalid(task, f"{wanted.name!r} names a call or a step. Give this wait another name.")
    if wanted.child is not None and wanted.child not in task.family.children:
        return _invalid(task, f"{wanted.child} is no child of this task")
    return Ready(answer=hindered) if (hindered := hindrance(task)) is not None else waits.wait_for(task, wanted, now)


def end(task: Task, ending: Ending) -> Ready:
    if task.life.is_over:
        return NOTHING
    if ending.error is not None:
        return Ready(ending.error)
    if (promised := _promised(task)) or ending.has_blocked_call:
        answer = Answer("promised", "the task goes on until it is made or denied", next(iter(promised), None))
        return Ready(ev.PathClosed() if task.program.path else None, answer=answer)
    if ending.answer is None:
        return NOTHING if task.program.left_open else Ready(ev.PathClosed(left_open=True))
    return Ready(ev.ProgramFinished(ending.answer))
