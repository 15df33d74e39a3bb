"""What passes between a parent and its children: setup and stops go down, and news goes up."""

from collections.abc import Sequence

from msgspec.structs import replace

from deadreckon.projections.decide import budget, status
from deadreckon.projections.state.family import FINISHED, Child, child_id
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.values import OWN_LOOP, Payload, Setup, Status, shorten


def depth(task: Task) -> int:
    return task.family.lineage.depth if task.family.lineage else 0


def lineage(parent: Task, child: Child) -> ev.Lineage:
    above = parent.family.lineage
    programs = (*(above.programs if above else ()), *filter(None, [parent.setup.program]))
    contracts = (above.contracts if above else {}) | parent.authority.contracts
    authority = parent.authority.policy, contracts, not parent.setup.own_loop or bool(above and above.has_all_tools)
    return ev.Lineage(parent.id, child.op, depth(parent) + 1, programs, *authority)


def child_setup(parent: Task, program: str | None, model: str, tools: Sequence[str] | None, *, files: bool) -> Setup:
    """Its parent's pool, sandbox, tools and settings file. Limits stay with the parent, and count the child too."""
    setup, allowed = parent.setup, parent.setup.only_tools
    if tools is not None:
        allowed = tuple(name for name in tools if allowed is None or name in allowed)
    source = f"fork:{parent.id}" if files and setup.has_workspace else None
    own = replace(setup, model=OWN_LOOP if program else model, program=program, only_tools=allowed)
    return replace(own, workspace=None, source=source, max_turns=None, max_tokens=None, max_cost=None)


def may_have(task: Task, tool: str, contract: Contract) -> bool:
    """Whether a task's model is offered this tool. It cannot start a program that it is itself a part of."""
    if (above := task.family.lineage) is None:
        return True
    if contract.starts_child and (above.depth >= limits.CHILD_LEVELS or tool in above.programs):
        return False
    return task.setup.only_tools is None or tool in task.setup.only_tools or tool == "read_result"


def why_no_child(task: Task, root: Task) -> str | None:
    if depth(task) >= limits.CHILD_LEVELS:
        return f"children may be {limits.CHILD_LEVELS} levels deep, and this task is at the last. Do the work in it."
    if root.family.descendants >= limits.CHILDREN_PER_TREE:
        return (
            f"{root.id} has {limits.CHILDREN_PER_TREE} tasks under it, which is the limit. Give each child more to do."
        )
    return None


def limit_above(ancestors: Sequence[Task], task: Task) -> ev.TaskFailed | None:
    for above in ancestors:
        if (reason := budget.limit_of_tree(above, task)) is not None:
            return ev.TaskFailed("limit", reason)
    return None


def starts_in_doubt(parent: Task) -> list[Operation]:
    unknown = (op for op in parent.ledger.open.values() if op.state == "unknown" and op.owner is None)
    return [op for op in unknown if op.starts_child] if parent.readable else []


def proof_of_start(child: str, parent: Task) -> ev.OperationConfirmed | None:
    """For a child that exists."""
    op = next((op for op in starts_in_doubt(parent) if child_id(parent.id, op.key) == child), None)
    return None if op is None else ev.OperationConfirmed(op.id, Payload(child), evidence="its child's log")


def order_for(child: Task, parent: Task) -> ev.StopRequested | ev.TaskResumed | None:
    """A stop is followed once, so a person can then continue the child alone."""
    if parent.family.stop is None or not child.readable:
        return None
    n, stop = parent.family.stop
    if not (parent.life.stopped or parent.leases.withdrawal):
        is_left = child.life.stopped and child.family.stopped_with_parent
        known = parent.family.children.get(child.id)
        return ev.TaskResumed(with_parent=True) if is_left and not (known and known.left_stopped) else None
    if child.family.followed_stop >= n or (stop.scope != "all" and child.life.is_over and not child.family.unfinished):
        return None
    return replace(stop, with_parent=n, note=shorten(f"{parent.id} was stopped"))


def news_of(child: Task, now: float) -> ev.ChildChanged:
    """With the answer as the child holds it."""
    standing, family = status.standing(child, now), child.family
    is_moving = standing.status not in FINISHED and status.is_moving(child, standing, now)
    shown: Status = "running" if is_moving else standing.status
    return ev.ChildChanged(
        child.id,
        child.chain.n,
        shown,
        "" if is_moving else shorten(standing.reason),
        child.life.answer if shown in ("completed", "completed_with_doubts") else None,
        shown == "stopped" and family.stopped_with_parent,
        len(child.ledger.doubts) + family.doubts,
        family.descendants,
        child.memory.turns + family.turns,
        child.memory.spent + family.spent,
        child.chain.era,
    )


def given_up(child: Child, reason: str) -> ev.ChildChanged:
    """News of a child whose own log will give no more."""
    known = child.news or ev.ChildChanged(child.id, 0, "failed")
    return replace(known, status="failed", reason=shorten(reason), stopped_with_parent=False)


def is_news(parent: Task, news: ev.ChildChanged, *, with_spending: bool) -> bool:
    child = parent.family.children.get(news.child)
    if child is None or not parent.readable:
        return False
    known = child.news
    if known is None:
        return True
    if news.status == known.status == "running" and not with_spending:  # a parent need not hear of every turn
        news = replace(news, doubts=known.doubts, turns=known.turns, spent=known.spent)
    same_answer = (known.answer and known.answer.value) == (news.answer and news.answer.value)
    is_same = same_answer and replace(news, n=known.n, era=known.era, answer=known.answer) == known
    return (news.era, news.n) >= (known.era, known.n) and not is_same
