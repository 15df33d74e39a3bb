"""What every view says of a command's requests and connections."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from deadreckon.projections.decide import reconciliation
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.rewinding import stands_in_part
from deadreckon.projections.state.task import Task
from deadreckon.schemas import limits
from deadreckon.schemas.gateway import CONNECT, Ref, Write
from deadreckon.schemas.values import shorten
from deadreckon.schemas.wording import counted

CUT_OFF = "was cut off, and is itself in no doubt"
WITHHELD = "[A reply may hold credentials, so only the model is shown it.]"
_COMMAND_CHARS = 2000
_COMMIT_CHARS = 12


class Request(Struct, frozen=True):
    method: str
    url: str
    size: int
    status: int | None
    """Of the last answer, if that gave the verdict."""
    refs: list[dict[str, str]]
    """Of a Git push, each with its `name` and its `old` and `new` commit."""


class Reached(Struct, frozen=True):
    """The addresses that a command, or the job that it started, reached apart from its requests."""

    reads: list[str]
    connections: list[str]
    watched: bool
    """If not, it may have made connections that are not listed."""


def status(op: Operation) -> int | None:
    if op.write is None or not op.attempts:
        return None
    said = op.receipt.text if op.receipt else op.attempts[-1].reason or op.reason
    return int(match[1]) if (match := re.match(r"status (\d{3})\b", said)) else None


def may_have_arrived(op: Operation) -> bool:
    """Whether this is an HTTP write that may have left, whatever its verdict."""
    has_left = any(attempt.outcome != "refused" for attempt in op.attempts) or status(op) is not None
    return op.write is not None and op.write.method != CONNECT and has_left


def request(op: Operation) -> Request | None:
    if (write := op.write) is None:
        return None
    refs = [{"name": ref.name, "old": ref.old, "new": ref.new} for ref in write.refs]
    return Request(write.method, write.url, write.size, status(op), refs)


def is_accounted(op: Operation) -> bool:
    """Whether this is a command that ran with the gateway on."""
    return bool(op.attempts) and all(attempt.contract.accounted for attempt in op.attempts)


def connected_to(op: Operation) -> list[str]:
    return [address.name for address in op.connections if address.name]


def is_watched(op: Operation) -> bool:
    return is_accounted(op) and all(address.name for address in op.connections)


def reached(op: Operation) -> Reached | None:
    if op.traffic is None and not is_accounted(op):
        return None
    return Reached([*op.traffic.reads] if op.traffic else [], connected_to(op), is_watched(op))


def is_contained(op: Operation) -> bool:
    """Whether other operations say all that it did outside: a command's requests, or the command of a connection.

    Those of a child say it for the operation that started that child.
    """
    if op.starts_child:
        return True
    if op.write is not None:
        return op.write.method == CONNECT and op.state == "confirmed"
    return is_accounted(op) and not op.connections and all(each.contract.accounted == "all" for each in op.attempts)


def is_cut_off(task: Task, op: Operation) -> bool:
    """Whether this is a command that was cut off and left no doubt. It is unknown until a worker fails it."""
    if not is_accounted(op) or op.attempts[-1].outcome != "lost" or op.resolved_by is not None:
        return False
    return op.state == "failed" or (op.state == "unknown" and reconciliation.leaves_no_doubt(task, op))


def may_stand(task: Task, op: Operation) -> bool:
    """Whether an outside operation did, or may have done, something that no other operation says."""
    has_run = op.state in ("confirmed", "attempted", "unknown") or op.partly or is_cut_off(task, op)
    return has_run and not is_contained(op)


def state(task: Task, op: Operation) -> str:
    """For people, to whom a cut-off command must not read as an error, nor a part that happened as nothing."""
    if op.undone_by is not None:
        return "undone"
    return "partly" if stands_in_part(op) else "cut off" if is_cut_off(task, op) else op.state


def command_line(command: Operation) -> str:
    args = command.args.value
    return shorten(str(args.get("command", "")) if isinstance(args, dict) else command.args.text, _COMMAND_CHARS)


def sender(task: Task, op: Operation) -> Operation | None:
    """None also where the log has lost it."""
    return task.ledger.operations.get(op.parent or "")


def ref_text(ref: Ref) -> str:
    old, new = ref.old[:_COMMIT_CHARS], ref.new[:_COMMIT_CHARS]
    if not ref.new.strip("0"):
        return f"deletes {ref.name}, which was at {old}"
    return f"moves {ref.name} from {old} to {new}" if ref.old.strip("0") else f"creates {ref.name} at {new}"


def contents(write: Write) -> str:
    if write.method == CONNECT:
        return "a plain connection"
    return "; ".join(ref_lines(write)) or counted(write.size, "byte")


def ref_lines(write: Write) -> list[str]:
    listed, more = write.refs[: limits.LISTED_PATHS], len(write.refs) - limits.LISTED_PATHS
    return [*map(ref_text, listed), *([f"has {more} more refs, which `show --json` lists"] if more > 0 else [])]


def reached_lines(its: Reached | None) -> list[str]:
    if its is None:
        return []
    lines = [f"read from {', '.join(its.reads)}"] if its.reads else []
    lines += [f"connected to {', '.join(its.connections)}"] if its.connections else []
    return lines if its.watched else [*lines, "unwatched: it may have made connections that are not recorded"]


def by_sender(operations: Iterable[Operation]) -> dict[str, list[Operation]]:
    found = defaultdict(list)
    for op in operations:
        if op.parent is not None:
            found[op.parent].append(op)
    return found


def under_commands(task: Task) -> Iterator[Operation]:
    """The ledger, with each request after the command that last sent it."""
    sent = by_sender(task.ledger.operations.values())
    for op in task.ledger.operations.values():
        if sender(task, op) is None:
            yield op
            yield from sent.get(op.id, ())
