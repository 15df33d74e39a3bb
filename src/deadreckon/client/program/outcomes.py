"""The errors by which a task's own loop learns that a call has no receipt."""

from deadreckon import errors
from deadreckon.projections.decide import status, waits
from deadreckon.projections.decide.wants import Answer
from deadreckon.projections.state import batches, memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task, Wait
from deadreckon.projections.views import inbox
from deadreckon.schemas.wording import noted


def _subject(op: Operation) -> str:
    return f"{op.name!r} ({op.id}, {op.tool})" if op.name else f"{op.id} ({op.title})"


def error_for(answer: Answer) -> errors.DeadreckonError:
    kinds = {"invalid": errors.UsageError, "task stopped": errors.Stopped}
    return kinds.get(answer.kind, errors.DeadreckonError)(answer.reason)


def failed(task: Task, op: Operation) -> errors.CallFailed:
    what = "failed" if op.state == "failed" else "was not run"
    what = f"happened only in part. {batches.account(op)}. The rest failed" if op.has_acted else what
    message = f"{task.id}: {_subject(op)} {what}: {op.reason}"
    error = errors.CallFailed(message, name=op.name or "", op=op.id, state=op.state, for_model=memory.result_text(op))
    error.repeats, error.reworded, error.items = op.repeats, op.reworded, tuple(sorted(op.done))
    return error


def failed_calls(error: BaseException) -> list[str]:
    if isinstance(error, BaseExceptionGroup):
        return [name for each in error.exceptions for name in failed_calls(each)]
    return [error.name] if isinstance(error, errors.CallFailed | errors.WaitTimeout) else []


def of_wait(task: Task, wait: Wait) -> errors.DeadreckonError | None:
    name, news = wait.terms.name, wait.news
    if wait.timed_out:
        timeout = errors.WaitTimeout(f"{task.id}: {waits.describe(wait.terms)}, and its time ran out")
        timeout.name = name
        return timeout
    if news is None or news.answer is not None:
        return None
    what = noted("was stopped" if news.status == "stopped" else "failed", news.reason)
    op = task.family.children[news.child].op
    error = errors.ChildFailed(f"its child {news.child} {what}", name=name, op=op, state=news.status, for_model=what)
    error.child = news.child
    return error


def blocked(task: Task, call: Operation, obstacle: Answer) -> errors.NeedsDecision:
    op = obstacle.op or call
    opening = f"{task.id}: " + ("" if op is call else f"{_subject(call)} is held, since ") + _subject(op)
    if obstacle.kind == "approval":
        remedy = f"Run the program again after: deadreckon approve {task.id} {op.id}"
        return errors.ApprovalNeeded(f"{opening} waits: {obstacle.reason}. {remedy}", task=task.id, op=op.id)
    if obstacle.kind == "rival":
        remedy = f"Have the program make that call first, or: deadreckon deny {task.id} {op.id}"
        return errors.ApprovalNeeded(f"{opening} {obstacle.reason}. {remedy}", task=task.id, op=op.id)
    resolve = inbox.resolve_command(task, op, "happened|not-happened [--retry]")
    remedy = {
        "verdict": "Run the program again later, or check the service and say",
        "tool": "Pass it to client.task(..., tools=[...]), or check the service and say",
    }.get(obstacle.kind, "Check the service, and run the program again after")
    message = f"{opening} may have happened ({op.reason}), and {obstacle.reason}. {remedy}:\n  {resolve}"
    error = errors.OutcomeUnknown(message, task=task.id, op=op.id)
    error.for_model = memory.result_text(op) if obstacle.kind == "accepted" else None
    error.verdict_at = obstacle.until
    return error


def path_left(task: Task, reason: str) -> errors.PathLeft:
    return errors.PathLeft(
        f"{task.id}: {reason}. Branch only on recorded values, so that every run takes the same path. "
        f'If you changed the program on purpose: deadreckon accept {task.id} --note "..."',
        task=task.id,
    )


def needs_person(task: Task, now: float) -> errors.NeedsDecision | errors.Refused:
    """For a task that cannot be entered."""
    items = [item for item in inbox.items(task, now) if item.op is None and item.kind not in ("unattended", "change")]
    if not items:
        return errors.Refused(f"{task.id}: {status.standing(task, now).reason}. Choose another id.")
    choices = "|".join(task.files.question.choices) if task.files.question else None
    remedy = f'Pass files="{choices}" to client.task' if choices else f"Go on with: {items[0].commands[0]}"
    return errors.NeedsDecision(f"{task.id}: {items[0].text} ({'; '.join(items[0].evidence)}). {remedy}", task=task.id)
