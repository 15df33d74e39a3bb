"""What a task waits for, and the messages that wait for it."""

from datetime import datetime

from msgspec import Struct

from deadreckon.projections.decide import waits
from deadreckon.projections.state.task import Task
from deadreckon.schemas.values import as_time


class WaitSummary(Struct, frozen=True):
    name: str
    """A program's name for it, or the operation of our agent."""
    topic: str | None
    child: str | None
    until: datetime | None
    text: str


def open_waits(task: Task) -> list[WaitSummary]:
    if task.life.is_over:
        return []
    of_program = (wait.terms for wait in task.program.waits.values())
    found = [WaitSummary(each.name, each.topic, each.child, each.until, waits.describe(each)) for each in of_program]
    op = next((op for op in task.ledger.batch if op.result_text is None), None)
    if op is not None and op.state == "intended" and waits.is_wait(task, op):
        until, text = waits.agent_waits_until(task, op)
        found += [WaitSummary(op.id, waits.topic_of(task, op), None, as_time(until), text)] if until else []
    return found


def unread(task: Task) -> dict[str, int]:
    return {topic: len(messages) for topic, messages in task.mail.items()}
