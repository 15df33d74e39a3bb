"""Turns a request that failed for now into a timer in the log, or into the task's failure."""

import re

from deadreckon.projections.decide import settlement
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import as_time, shorten
from deadreckon.services.agent.model import BadRequest, Transient

_LONGEST_PAUSE_SECONDS = 30.0


def event_for(task: Task, error: Exception, began: float, now: float) -> ev.ModelUnavailable | ev.TaskFailed:
    """`began` is when the try did."""
    if not isinstance(error, Transient):
        return ev.TaskFailed("model", shorten(f"{error}{_hint(task, error)}"))
    tries, lasted = (task.memory.outage.tries + 1, task.memory.outage.lasted) if task.memory.outage else (1, 0.0)
    lasted += max(0.0, now - began)
    left, asked = task.setup.outage_seconds - lasted, error.retry_after or 0.0
    if left <= 0 or asked > left:
        why = f"it asks for a pause of {asked:g} s" if left > 0 else f"that has lasted for {lasted:.0f} s"
        return ev.TaskFailed("model", shorten(f"{error} ({why}, and outage_seconds is {task.setup.outage_seconds:g})"))
    pause = min(left, max(asked, settlement.backoff(f"{task.id}/{task.chain.n}", tries + 1, _LONGEST_PAUSE_SECONDS)))
    return ev.ModelUnavailable(shorten(str(error)), as_time(now + pause), tries, lasted + pause)


def _hint(task: Task, error: Exception) -> str:
    named = [name for name in task.setup.model_options if re.search(rf"\b{re.escape(name)}\b", str(error))]
    return f" (change {named[0]} in [model_options], and resume)" if named and isinstance(error, BadRequest) else ""
