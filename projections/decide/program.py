"""Decisions for a task whose loop is a user's program."""

from collections.abc import Callable, Collection
from typing import Literal

from msgspec import Struct

from deadreckon.projections.decide import authority, dispatch, reconciliation
from deadreckon.projections.decide.settlement import AskPerson, WaitUntil
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.contracts import Contract, Reach
from deadreckon.schemas.values import Payload


class Obstacle(Struct, frozen=True):
    """What keeps a call from its result, and is not just about to give way."""

    kind: Literal["approval", "person", "verdict", "tool", "accepted", "rival"]
    op: Operation
    """The call's own operation, or the unknown one that holds it."""
    reason: str
    until: float | None = None


def obstacle(task: Task, op: Operation, now: float, can_run: dispatch.CanRun) -> Obstacle | None:
    if dispatch.is_held(task, op):
        op = dispatch.holding(task) or op
    if op.request is not None and authority.awaits_approval(task, op):
        return Obstacle("approval", op, op.request.reason)
    if op.state != "unknown" or (reconciliation.may_go_on(task, op, now) and can_run(op)):
        return None
    if op.doubt_accepted:
        return Obstacle("accepted", op, "the task goes on with that doubt")
    step = reconciliation.step_for(task, op, now)
    if isinstance(step, AskPerson):
        return Obstacle("person", op, step.reason)
    if not can_run(op):
        return Obstacle("tool", op, f"this run has not offered the tool {op.tool}, which could settle it")
    return Obstacle("verdict", op, step.reason, step.verdict_at or step.at) if isinstance(step, WaitUntil) else None


def promised(task: Task) -> list[Operation]:
    """The calls that wait for approval or have it. The task cannot finish without them."""
    return [op for op in task.active.values() if authority.is_promised(op) and not op.by_person]


def rival(task: Task, op: Operation, is_reached: Callable[[Operation], bool]) -> Obstacle | None:
    """A promised call of the same tool that this run has not made. This one may be the same action under a new name."""
    if op.state != "intended" or authority.is_promised(op):
        return None
    if (
        other := next((each for each in promised(task) if each.tool == op.tool and not is_reached(each)), None)
    ) is None:
        return None
    return Obstacle("rival", other, "waits for approval" if other.approval is None else "is approved and not yet made")


def conflict(op: Operation) -> str:
    """Why a call that differs cannot go by the name that this operation has."""
    return (
        f"the name {op.name!r} stands for {op.id}, {op.tool}({op.args.text[:300]}), and this call differs. "
        "Give another action another name. If an argument changes from run to run, get it from a recorded step."
    )


def _spare_tool(task: Task, in_use: Collection[str]) -> str | None:
    """The oldest one that nothing depends on. It is declared again at its next call."""
    needed = {op.tool for ops in (task.open, task.watched) for op in ops.values()}
    return next((tool for tool in task.contracts if tool not in needed and tool not in in_use), None)


def lack_of_room(task: Task, tool: str, in_use: Collection[str]) -> str | None:
    if tool in task.contracts or len(task.contracts) < limits.TOOLS_PER_TASK or _spare_tool(task, in_use):
        return None
    return f"{tool} is past the limit of {limits.TOOLS_PER_TASK} tools in use in one task"


def is_declared(task: Task, tool: str, contract: Contract, reach: Reach, shape: str | None = None) -> bool:
    known = task.contracts.get(tool), task.reach.get(tool, Reach())
    return known == (contract, reach) and shape in (None, task.shapes.get(tool))


def declaration(
    task: Task, tool: str, contract: Contract, reach: Reach, in_use: Collection[str], shape: str | None = None
) -> ev.ToolsLoaded | None:
    """None if the task knows the tool as it is."""
    if is_declared(task, tool, contract, reach, shape):
        return None
    contracts = task.contracts | {tool: contract}
    if len(contracts) > limits.TOOLS_PER_TASK and (spare := _spare_tool(task, in_use)):
        del contracts[spare]
    reaches = {
        name: each for name, each in (task.reach | {tool: reach}).items() if each != Reach() and name in contracts
    }
    shapes = {name: each for name, each in (task.shapes | {tool: shape}).items() if each and name in contracts}
    return ev.ToolsLoaded(contracts, Payload([]), reaches, shapes)
