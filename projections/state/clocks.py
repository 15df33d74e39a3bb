"""Notices a time of day that was set back, which would make a key or an approval seem younger than it is."""

import math

from msgspec.structs import replace

from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.values import Clock

# Two readings of one clock differ by less.
_NOISE_SECONDS = 0.02
_FREQUENT = ev.ModelReplied, ev.OperationConfirmed, ev.CallIntended, ev.StepRecorded, ev.StepStarted
_BOOTS_KEPT = 64


def is_stamped(body: ev.Body) -> bool:
    if isinstance(body, ev.AttemptStarted):
        return body.contract.key_ttl is not None or body.contract.lookup
    return not isinstance(body, _FREQUENT)


def is_news(task: Task, clock: Clock) -> bool:
    return task.chain.clocks.get(clock.boot, math.inf) - clock.offset > _NOISE_SECONDS


def observe(task: Task, at: float, clock: Clock | None) -> None:
    """Before the event with this time and clock is folded."""
    if clock is None:
        return
    known = task.chain.clocks.pop(clock.boot, None)
    if known is not None and known - clock.offset > _NOISE_SECONDS:
        _set_back(task, known - clock.offset, known - clock.offset)
    elif task.updated_at - at > 2 * limits.CLOCK_SKEW_SECONDS:
        # It is behind another machine or an earlier boot, and nothing tells by how much more.
        _set_back(task, math.inf, task.updated_at - at)
    task.chain.clocks[clock.boot] = clock.offset
    if len(task.chain.clocks) > _BOOTS_KEPT:
        del task.chain.clocks[next(iter(task.chain.clocks))]


def _set_back(task: Task, at_most: float, at_least: float) -> None:
    """An approval loses only what is sure, or a worker whose clock is behind could never use one."""
    for op in task.ledger.active.values():
        op.set_back += at_most if op.attempts else 0.0
        if op.approval is not None:
            op.approval = replace(op.approval, expires_at=op.approval.expires_at - at_least)
