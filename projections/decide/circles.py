"""Notices a model that goes in circles: turn after turn that only repeats a recent one."""

import re
from collections.abc import Iterator
from itertools import islice

from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import SLEEP_TOOL
from deadreckon.schemas.values import Payload, shorten

LONGEST_CIRCLE = 8
WAIT_SECONDS = 30
"""A sleep of this length shows that the model is waiting for something."""
# After how many repeats the model is told, and after how many a person is asked.
FAILING = 3, 10
FRUITLESS = 10, 30

_COMMAND_FAILED = re.compile(r"\n\[(exit status -?[1-9]|timed out after)")


def _failed(op: Operation) -> bool:
    command_failed = op.tool == "shell" and _COMMAND_FAILED.search((op.result_text or "")[-400:]) is not None
    return op.state != "confirmed" or command_failed


def _waited(op: Operation) -> bool:
    seconds = op.args.value.get("seconds") if op.tool == SLEEP_TOOL and op.state == "confirmed" else None
    return isinstance(seconds, int | float) and seconds >= WAIT_SECONDS


def _recent_turns(task: Task) -> Iterator[list[Operation]]:
    """The calls of each, the newest first."""
    for index in range(len(task.memory.entries) - 1, task.memory.asking.since - 1, -1):
        if isinstance(reply := task.memory.entries[index], ev.ModelReplied) and reply.intents:
            yield [task.ledger.operations[intent.op] for intent in reply.intents]


def _gist(payload: Payload | None) -> object:
    """A stored value gets a new id each time, so its excerpt and its size stand for it."""
    return payload and (payload.value, payload.blob and payload.blob.size)


def _result(op: Operation) -> object:
    return _gist(op.receipt) or op.reason, [image.blob.size for image in op.images]


def _repeats(task: Task, op: Operation, earlier: Operation) -> bool:
    if op.tool != earlier.tool or _gist(op.args) != _gist(earlier.args):
        return False
    changed_files, same_result = op.result_n in task.files.snapshots, _result(op) == _result(earlier)
    if _failed(op):  # the words of a failure often hold a time or an id, so new ones alone are no progress
        return _failed(earlier) and (same_result or not changed_files)
    return same_result and not changed_files and not _waited(op)


def _stale_turns(task: Task) -> list[list[Operation]]:
    """The unbroken run of turns, the newest first, in which every call repeats a recent one."""
    older = _recent_turns(task)
    turns, count = list(islice(older, LONGEST_CIRCLE + 1)), 0
    while count < min(len(turns), FRUITLESS[1]):
        before = [op for turn in turns[count + 1 :] for op in turn]
        if not all(any(_repeats(task, op, earlier) for earlier in before) for op in turns[count]):
            break
        turns += islice(older, 1)
        count += 1
    return turns[:count]


def notice(task: Task) -> ev.ModelCircled | None:
    """What is to be recorded before the model is asked again."""
    if task.setup.model.startswith("script:") and not any(map(_failed, task.ledger.batch)):
        return None  # a person wrote those repeats
    stale = _stale_turns(task)
    failing = any(_failed(op) for turn in stale[:LONGEST_CIRCLE] for op in turn)
    tell_at, ask_at = FAILING if failing else FRUITLESS
    if len(stale) < tell_at:
        return None
    asking = task.memory.asking
    turns_since = sum(isinstance(entry, ev.ModelReplied) for entry in task.memory.entries[asking.circled_at :])
    was_told = asking.circled is not None and turns_since <= len(stale)
    if was_told and (len(stale) < ask_at or turns_since == 0):
        return None
    calls = dict.fromkeys(f"{op.tool}({shorten(op.args.text, 200)})" for turn in stale for op in turn)
    return ev.ModelCircled(len(stale), Payload(", ".join(islice(calls, 4))), ask=was_told)


def describe(circled: ev.ModelCircled) -> str:
    return f"the model goes in circles: its last {circled.turns} turns only repeated {circled.calls.text}"


def warning(circled: ev.ModelCircled) -> str:
    return (
        f"You are going in circles: your last {circled.turns} turns only repeated {circled.calls.text}, with the same "
        "outcome. Try another way, or answer with what stops you. If you are waiting for something, call "
        f"{SLEEP_TOOL} for {WAIT_SECONDS} seconds or more between looks."
    )
