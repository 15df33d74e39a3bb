"""Which of a pool's executors tries first for a task. The others follow at intervals, and the log picks one."""

from collections.abc import Sequence

from deadreckon.bus.roster import affinity
from deadreckon.host.home import host_of
from deadreckon.projections.state.task import Task
from deadreckon.schemas.work import Presence
from deadreckon.services.executor.loading import BUILT_IN


def place_in_line(task: Task, me: str, executors: Sequence[Presence]) -> int | None:
    """None if another executor has more of the tools that the task uses."""
    awaited = {op.tool for op in task.ledger.open.values() if op.tool in task.authority.contracts} - BUILT_IN
    known = task.authority.contracts.keys() - BUILT_IN

    def fitness(executor: Presence) -> tuple[bool, bool]:
        return awaited <= set(executor.tools), known <= set(executor.tools)

    def order(worker: str) -> tuple[bool, bool, bool, bytes]:
        warm = task.setup.has_workspace and host_of(worker) == host_of(task.leases.last_worker)
        return worker == lost, not warm, worker != task.leases.last_worker, affinity(task.id, worker)

    lost = None if task.leases.released else task.leases.last_worker
    best = max(map(fitness, executors), default=None)
    line = [each.worker for each in executors if fitness(each) == best and (each.worker == me or not each.full)]
    return sorted(line, key=order).index(me) if me in line else None
