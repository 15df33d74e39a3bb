"""Memory as it was at an earlier position, and what the model is told when it is taken back there."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from deadreckon.projections.state import batches, memory, unheard
from deadreckon.projections.state.family import started_by
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Moment, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import shorten
from deadreckon.schemas.wording import counted

_LINE_CHARS = 800
_NOTE_CHARS = 300
_NOT_MADE = ("intended", "cancelled")


def keep_moment(task: Task) -> None:
    """Note where memory stands, if that has changed."""
    held, answer = task.memory, task.life.answer
    last = held.moments[-1] if held.moments else None
    if (
        last is None
        or last.memory is not held.entries
        or (last.length, last.unread_length) != (len(held.entries), len(held.unread))
        or last.compaction is not held.compaction
        or last.answer is not answer
    ):
        lists = held.entries, len(held.entries), held.unread, len(held.unread)
        held.moments.append(Moment(task.chain.n, *lists, held.compaction, answer, held.retold))


def objection(task: Task, n: int) -> str | None:
    """Why the task cannot be brought back to this position."""
    if task.setup.own_loop:
        return f"the memory of {task.id} is its program's own, so it cannot be taken back. `restore` gives its files"
    if n > task.chain.n:
        return f"{task.id} has {counted(task.chain.n, 'event')}, so there is no event {n}"
    if not task.memory.moments or n < task.memory.moments[0].n:
        earlier = f". For an earlier point, fork {task.origin.task}" if task.origin else ""
        return f"{task.id} has no memory of its own at event {n}{earlier}"
    snapshots = task.files.snapshots
    if (at := files_position(task, n)) is not None and snapshots[at].expired:
        later = next((n for n, kept in snapshots.items() if n > at and not (kept.expired or kept.saved)), None)
        instead = f". The next that are kept are at event {later}" if later else ""
        return f"{task.id}: the files of event {n} have expired{instead}"
    return None


def files_position(task: Task, n: int) -> int | None:
    """The commit that holds the files as of this event. Before the first, they were as that one found them."""
    commits = [at for at, kept in task.files.snapshots.items() if not kept.saved]
    return commits[max(0, bisect_right(commits, n) - 1)] if commits else None


def recall(task: Task, n: int) -> Moment:
    """Memory at this position, with no call left open. A reply that had no result yet is left out, to be asked anew."""
    moment = task.memory.moments[bisect_right(task.memory.moments, n, key=lambda each: each.n) - 1]
    entries, retold = moment.memory[: moment.length], moment.retold
    if entries and isinstance(reply := entries[-1], ev.ModelReplied):
        calls = [task.ledger.operations[intent.op] for intent in reply.intents]
        late = [op for op in calls if op.id not in retold and not 0 < op.result_n <= n]
        if late and len(late) == len(calls):
            entries.pop()
        else:
            retold = retold | {op.id: _in_place_of_result(op) for op in late}
    unread = moment.unread[: moment.unread_length]
    return replace(moment, memory=entries, length=len(entries), unread=unread, retold=retold)


def _in_place_of_result(op: Operation) -> str:
    if not op.external:
        return "Not run: you were taken back to before this call."
    return f"You were taken back to before the result of {op.id}. The note that follows says what became of it."


def outside_since(task: Task, n: int) -> list[Operation]:
    """Outside actions of which memory at this position has no news, or only old news."""
    outside = (op for op in task.ledger.operations.values() if op.external and op.undoes is None)
    untold = {op.id for op in unheard.since(task, n)}
    return [op for op in outside if op.changed_n > n or op.state in ("attempted", "unknown") or op.id in untold]


def outside_below(task: Task, n: int, descendants: Mapping[str, Task]) -> Iterator[tuple[Task, Operation]]:
    """The same of the tasks below it. Memory has news of a child's actions once it has heard of that child's end."""
    for child in task.family.children.values():
        if (below := descendants.get(child.id)) is not None:
            heard = child.heard_up_to(n)
            yield from ((below, op) for op in outside_since(below, heard) if not op.starts_child)
            yield from outside_below(below, heard, descendants)


def can_undo(task: Task, op: Operation) -> bool:
    contract = task.authority.contracts.get(op.tool)
    stands = op.state == "confirmed" and op.undone_by is None and not op.by_person
    return stands and contract is not None and contract.undo


def lines_of_descendants(task: Task, n: int, descendants: Mapping[str, Task]) -> tuple[str, ...]:
    """Those that are unknown come first, since the list is cut to fit an event."""
    since = [(below, op) for below, op in outside_below(task, n, descendants) if op.partly or op.state not in _NOT_MADE]
    since.sort(key=lambda pair: (pair[1].state not in ("attempted", "unknown"), -pair[1].changed_at))
    lines = [
        shorten(f"- by the child {below.id}: {memory.call_text(op)}: {fate(below, op)}", _LINE_CHARS)
        for below, op in since[: memory.DIGEST_CONFIRMED]
    ]
    lines += [f"- and {more} more outside actions of children"] if (more := len(since) - len(lines)) else []
    return tuple(lines)


def note(task: Task, n: int, below: Sequence[str] = ()) -> str:
    since = outside_since(task, n)
    settled = [op for op in since if op.state not in ("attempted", "unknown")]
    left_out = {op.id for op in settled[: -memory.DIGEST_CONFIRMED]}
    lines = [f"- {memory.call_text(op)}: {fate(task, op)}" for op in since if op.id not in left_out]
    lines += [f"- and {len(left_out)} earlier outside actions"] if left_out else []
    lines += below
    what = "memory and workspace" if task.setup.has_workspace else "memory"
    opening = f"A person took your {what} back to this point."
    if not lines:
        return f"{opening} Nothing was done outside since then."
    return f"{opening} The outside world was not taken back. Since this point:\n" + "\n".join(lines)


def stands_in_part(op: Operation) -> bool:
    """A part of it happened, and the rest did not. That holds too while its rest waits, and once that is cancelled."""
    return op.partly and op.state in ("failed", "intended", "cancelled")


def fate(task: Task, op: Operation) -> str:
    if op.state in ("attempted", "unknown"):
        return "outcome unknown; do not repeat it" + (f". {batches.account(op)}" if op.partly else "")
    if stands_in_part(op):
        said = f" ({shorten(op.reason, _NOTE_CHARS)})" if op.reason and not op.done else ""
        return f"DONE IN PART, which still stands; do not repeat that part. {batches.account(op)}{said}"
    if op.state != "confirmed":
        return "was cut off" if op.state == "failed" and op.attempts[-1].contract.accounted else "did not happen"
    if op.undone_by is not None:
        return f"happened, and was undone by {op.undone_by}"
    if (child := started_by(task.id, op)) is not None:
        return f"started the child {child}; whatever that did outside stands"
    if op.attempts[-1].contract.repeatable:
        return "was run; whatever it did outside the workspace stands"
    undo = "a person can undo it" if can_undo(task, op) else "it has no undo"
    return f"DONE and still stands; {undo}; receipt {memory.receipt_text(op)}"
