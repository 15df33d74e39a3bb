"""Reads the tasks below one."""

from collections.abc import Callable

from deadreckon.log.stream_view import Log
from deadreckon.projections.state.family import Child
from deadreckon.projections.state.task import Task


async def of(log: Log, parent: Task, is_wanted: Callable[[Child], bool] = bool) -> dict[str, Task]:
    """Each before its own children. An erased one is among them; one that has no task, or not yet, is not."""
    found = {}
    for child in [*filter(is_wanted, parent.family.children.values())]:
        async with log.open(child.id, must_exist=False) as opened:
            task = opened.state
        if task.life.erasure is not None or task.family.parent == parent.id:
            found[task.id] = task
            found |= await of(log, task, is_wanted)
    return found
