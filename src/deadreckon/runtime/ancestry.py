"""Carries news from a child's log to its ancestors', and reads what they allow."""

from collections.abc import Awaitable, Callable
from functools import partial

from deadreckon.log.stream_view import Log
from deadreckon.projections.decide import budget, tree
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Blob

CopyBlob = Callable[[Blob, str, str], Awaitable[None]]
"""From one task's store to another's."""


async def ancestors(log: Log, task: Task) -> list[Task]:
    """Nearest first."""
    found = []
    while task.family.lineage is not None:
        async with log.open(task.family.lineage.parent, must_exist=False) as parent:
            found.append(task := parent.state)
    return found


async def tell_ancestors(log: Log, task: Task, actor: str, copy: CopyBlob | None = None) -> None:
    """A worker has no `copy`: it tells what was spent, and leaves an answer that lies in the store to control."""
    is_news = partial(tree.is_news, with_spending=copy is None)
    while (lineage := task.family.lineage) is not None:
        async with log.open(lineage.parent, must_exist=False, fresh=False) as parent:
            news = tree.news_of(task, log.machine.now())
            if news.child not in parent.state.family.children:
                await parent.refresh()
            if news.answer and news.answer.blob and is_news(parent.state, news):
                if copy is None:
                    return
                await copy(news.answer.blob, task.id, lineage.parent)
            if not await parent.append(actor, lambda state: news if is_news(state, news) else None):  # noqa: B023
                return
            task = parent.state


async def limit_above(log: Log, task: Task, actor: str) -> ev.TaskFailed | None:
    """Before a turn. Each child that is at work meanwhile may have one turn that is not counted yet."""
    if not any(map(budget.is_limited, await ancestors(log, task))):
        return None
    await tell_ancestors(log, task, actor)
    return tree.limit_above(await ancestors(log, task), task)
