"""What views say of a task's children, and of its whole tree."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from deadreckon.projections.decide import status
from deadreckon.projections.state.family import Child
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Status
from deadreckon.schemas.wording import some_of


class ChildSummary(Struct, frozen=True, kw_only=True):
    id: str
    op: str
    name: str | None
    program: str | None
    status: Status
    reason: str | None
    descendants: int
    doubts: int
    """This and what follows take in the tasks below it."""
    turns: int
    cost: float | None


class Totals(Struct, frozen=True, kw_only=True):
    """Of a task and all below it, as far as they have told it."""

    descendants: int
    doubts: int
    turns: int
    tokens: dict[str, int]
    cost: float | None


def _child(parent: Task, child: Child, own: Task | None, now: float) -> ChildSummary:
    news = child.news or ev.ChildChanged(child.id, 0, child.status)
    standing = status.Standing(news.status, reason=news.reason) if own is None else status.standing(own, now)
    return ChildSummary(
        id=child.id,
        op=child.op,
        name=parent.ledger.operations[child.op].name,
        program=child.setup.program if child.setup else None,
        status=standing.status,
        reason=standing.reason or None,
        descendants=news.descendants,
        doubts=news.doubts,
        turns=news.turns,
        cost=news.spent.cost,
    )


def children(task: Task, now: float, descendants: Mapping[str, Task]) -> list[ChildSummary]:
    """One that is not among `descendants` stands as its parent last heard."""
    return [_child(task, child, descendants.get(child.id), now) for child in task.family.children.values()]


def totals(task: Task) -> Totals | None:
    if not (family := task.family).children:
        return None
    spent = task.memory.spent + family.spent
    return Totals(
        descendants=family.descendants,
        doubts=len(task.ledger.doubts) + family.doubts,
        turns=task.memory.turns + family.turns,
        tokens={"input": spent.input_tokens, "output": spent.output_tokens},
        cost=spent.cost,
    )


def remarks(by_task: Mapping[str, Sequence[str]]) -> list[str]:
    """Each once. One that the first task does not make names those that do."""
    whose: dict[str, list[str]] = {}
    for task, texts in by_task.items():
        for text in texts:
            whose.setdefault(text, []).append(task)
    first = next(iter(by_task))
    return [text if tasks[0] == first else f"{some_of(tasks)}: {text}" for text, tasks in whose.items()]


def without_record(tree: Sequence[Task]) -> list[str]:
    """A caveat, if the tree's logs name children that are not in it."""
    known = {task.id for task in tree}
    lacking = [child for task in tree for child in task.family.children if child not in known]
    return [f"These children have no record here, or none yet: {some_of(lacking)}."] if lacking else []
