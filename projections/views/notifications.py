"""An item of the inbox as a notification: its id, its bounded body, and its words for mail and chat."""

import re
from collections.abc import Sequence

import msgspec

from deadreckon.projections.state.task import Task
from deadreckon.projections.views.inbox import Item
from deadreckon.schemas import envelope, limits
from deadreckon.schemas.notifications import Matter, Notification
from deadreckon.schemas.values import as_time, shorten
from deadreckon.schemas.wording import counted, escaped_line, one_line

_LINES = 10
_LINE_CHARS = 500
_HEADLINES = {
    "approval": "waits for approval",
    "unknown": "has an action that may have happened",
    "duplicate": "has an action that happened more than once",
    "failure": "failed",
    "unattended": "will not go on by itself",
    "unmade": "will not go on by itself",
    "schedule": "needs a look",
}
_BREAK = "\u200b"
_NO_TAGS = str.maketrans({"<": "\u2039", ">": "\u203a", "@": f"@{_BREAK}"})
_NO_MARKUP = str.maketrans({"*": "\u2217", "`": "\u02cb", "~": "\u223c", "|": "\u2223"})
_LINK_JOINT = re.compile(r":(?=//|[a-z0-9_+-]+:)|(?<=\w)\.(?=[^\W\d]{2})|\](?=[(\[])|(?<=mailto):|#(?=\w)", re.I)
_OUTER_UNDERSCORE = re.compile(r"(?<![^\W_])_|_(?![^\W_])")


def id_of(*facts: object) -> str:
    return "msg_" + envelope.digest(msgspec.json.encode(facts))[:32]


def _occasion(task: Task, item: Item) -> object:
    """What stays the same while the item is open, and differs when it comes anew."""
    if item.op is not None:
        op = task.ledger.operations[item.op]
        return op.requested_at if item.kind in ("approval", "unmade") else (len(op.attempts), op.duplicates)
    if item.kind == "change":
        return [each.digest for each in task.authority.withheld.values()]
    if item.kind == "log":
        return task.chain.strays[0].seq
    if item.kind == "held":
        return task.chain.era, task.leases.epoch
    if item.kind == "unattended" and (stall := task.leases.stall) is not None and stall.phase != "worker":
        return stall.phase, task.memory.turns, len(task.ledger.operations)  # each new try takes a lease
    return task.leases.epoch


def item_id(task: Task, item: Item) -> str:
    """From the log alone, so every control and every restart comes to the same one."""
    return id_of(task.id, task.created_at, item.kind, item.op, _occasion(task, item))


def _notification(matter: Matter, at: float) -> Notification:
    return Notification(f"deadreckon.{matter.kind}", as_time(at), matter)


def about(item: Item, its_id: str, asked_at: float, reminder: int) -> Notification:
    fits = len(msgspec.json.encode(item.args)) <= limits.NOTIFIED_ARGUMENT_BYTES
    matter = Matter(
        id=its_id,
        kind=item.kind,
        task=item.task,
        op=item.op,
        tool=item.tool and shorten(item.tool, _LINE_CHARS),
        args=item.args if fits else None,
        text=shorten(item.text, limits.NOTIFIED_TEXT_CHARS),
        evidence=tuple(shorten(line, _LINE_CHARS) for line in item.evidence[:_LINES]),
        # A part of a command could do something else than the whole.
        commands=tuple(line for line in item.commands[:_LINES] if len(line) <= _LINE_CHARS) or ("deadreckon inbox",),
        hint=item.hint and shorten(item.hint, 2 * _LINE_CHARS),
        reminder=reminder,
    )
    return _notification(matter, asked_at)


def backlog(items: Sequence[Item], its_id: str, at: float) -> Notification:
    """One for all that was in the inbox before a URL was added."""
    first = sorted(items, key=lambda item: (item.kind in ("failure", "unattended"), item.age_seconds))[:_LINES]
    matter = Matter(
        id=its_id,
        kind="backlog",
        text=f"Notifications are on. The inbox has {counted(len(items), 'item')} from before.",
        evidence=tuple(one_line(f"{item.task}: {item.text}", _LINE_CHARS) for item in first),
        commands=("deadreckon inbox",),
    )
    return _notification(matter, at)


def title(matter: Matter) -> str:
    """Only ids and our own words, since it becomes a mail's header."""
    if matter.task is None:
        return "deadreckon: the inbox has older items"
    headline = _HEADLINES.get(matter.kind, "needs a decision")
    return f"deadreckon: {matter.task} {headline}{' (reminder)' if matter.reminder else ''}"


def _one_line(text: str) -> str:
    return escaped_line(text).replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


def _inert(line: str) -> str:
    """Reads the same, but no chat finds a mention, a link or markup in it. Chats agree on no way of escaping."""
    line = _OUTER_UNDERSCORE.sub("\u02cd", line.translate(_NO_TAGS).translate(_NO_MARKUP))
    return _LINK_JOINT.sub(rf"\g<0>{_BREAK}", line)


def words(matter: Matter, most: int, *, for_chat: bool) -> str:
    """No text of a task's can begin a line. Where room is short, the commands come before the evidence."""
    lines = [f"What: {matter.text}", *(f"Evidence: {line}" for line in matter.evidence)]
    lines += [f"Hint: {matter.hint}"] if matter.hint else []
    facts = "\n".join(_inert(_one_line(line)) if for_chat else _one_line(line) for line in lines)
    commands = "".join(f"\n{_one_line(line)}" for line in matter.commands)
    commands = "\n" + (commands.translate(_NO_TAGS) if for_chat else commands)
    if len(commands) > most // 2 and len(facts) + len(commands) > most:
        commands = "\n\ndeadreckon inbox"
    return shorten(facts, max(1, most - len(commands))) + commands
