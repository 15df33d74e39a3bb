"""The part of `advance` that ends waits for a time, a message or a child: a program's, and our agent's."""

import math
from collections.abc import Iterable
from itertools import takewhile

from deadreckon.projections.decide import wants
from deadreckon.projections.decide.wants import Answer, Ready
from deadreckon.projections.state import memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task, Wait
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import MAX_SLEEP_SECONDS, SLEEP_TOOL
from deadreckon.schemas.subjects import is_name
from deadreckon.schemas.values import as_time


def ending(task: Task, wait: Wait) -> tuple[float, bool]:
    """When it ends, and whether by its deadline. Times in the log decide, so downtime does not change which."""
    terms, came = wait.terms, math.inf
    until = terms.until.timestamp() if terms.until else math.inf
    if terms.topic is not None and (mail := task.mail.get(terms.topic)):
        came = mail[0].at if mail[0].n > wait.n else min(mail[0].at, until)
    elif terms.child is not None and (child := task.family.children[terms.child]).has_ended:
        came = child.news_at
    return (came, False) if came <= until and came < math.inf else (until, True)


def can_end(task: Task, wait: Wait, now: float) -> bool:
    at, by_deadline = ending(task, wait)
    return not by_deadline or at <= now


def first_to_end(task: Task, among: Iterable[Wait], now: float) -> Wait | None:
    ready = (wait for wait in among if can_end(task, wait, now))
    return min(ready, key=lambda wait: (ending(task, wait)[0], wait.n), default=None)


def wait_for(task: Task, wanted: wants.Wait, now: float) -> Ready:
    """For a name that is free, in a task that goes on."""
    wait = task.program.waits.get(wanted.name)
    if wait is None or (wait.terms.topic, wait.terms.child) != (wanted.topic, wanted.child):
        until = None if wanted.seconds is None else as_time(now + wanted.seconds)
        return Ready(ev.WaitStarted(wanted.name, until, wanted.topic, wanted.child))
    at, by_deadline = ending(task, wait)
    if not can_end(task, wait, now):
        return Ready(answer=Answer("waits"), wake_at=at if at < math.inf else None)
    if first_to_end(task, [wait, *(task.program.waits[name] for name in wanted.beside)], now) is not wait:
        return Ready(answer=Answer("behind"))
    return Ready(ev.WaitEnded(wanted.name, by_deadline and (wanted.topic, wanted.child) != (None, None)))


def describe(terms: ev.WaitStarted) -> str:
    if terms.child is not None:
        return f"it waits for its child {terms.child}"
    if terms.topic is None:
        return f"{terms.name!r} sleeps"
    return f"{terms.name!r} waits for a message" + (f" on the topic {terms.topic}" if terms.topic else "")


def _argument(op: Operation, name: str) -> object:
    return op.args.value.get(name) if isinstance(op.args.value, dict) else None


def topic_of(task: Task, op: Operation) -> str | None:
    """If it is a call of our agent's `receive`."""
    contract, topic = task.authority.contracts.get(op.tool), _argument(op, "topic")
    return topic if contract is not None and contract.role == "receive" and isinstance(topic, str) else None


def is_receiving(task: Task, topic: str) -> bool:
    return any(op.state == "intended" and topic_of(task, op) == topic for op in task.ledger.batch)


def topic_taken(task: Task, op: Operation) -> str | None:
    """The topic whose oldest message this attempt of `receive` gives, if there was one at its claim."""
    topic = topic_of(task, op)
    return topic if topic in task.mail and task.mail[topic][0].n < op.claimed_n else None


def is_wait(task: Task, op: Operation) -> bool:
    return not task.setup.own_loop and (op.tool == SLEEP_TOOL or topic_of(task, op) is not None)


def has_new_message(task: Task, *, on_any_topic: bool) -> bool:
    """One that the model did not know of when it chose to wait."""
    seen = reply.seen if (reply := memory.last_reply(task)) else 0
    has_mail = on_any_topic and any(mail[-1].n > seen for mail in task.mail.values())
    return has_mail or any(said.by_person for said in task.memory.unread)


def began(task: Task, op: Operation) -> float:
    earlier = takewhile(lambda other: other is not op, task.ledger.batch)
    return max([op.intended_at, *(other.changed_at for other in earlier)])


def agent_waits_until(task: Task, op: Operation) -> tuple[float, str]:
    """The call is made when its wait is over. Arguments that do not fit are refused at once."""
    topic = topic_of(task, op)
    seconds = _argument(op, "seconds" if topic is None else "timeout_seconds")
    if not (isinstance(seconds, int | float) and 0 < seconds <= MAX_SLEEP_SECONDS):
        return 0.0, ""
    if topic is not None and (topic in task.mail or not is_name(topic)):
        return 0.0, ""
    if has_new_message(task, on_any_topic=topic is None):
        return 0.0, ""
    what = "sleeps" if topic is None else f"waits for a message on the topic {topic}"
    return began(task, op) + seconds, f"{op.id} {what}"
