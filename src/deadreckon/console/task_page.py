"""One task, as its page shows it. Long texts are cut, and long lists come in pages."""

from bisect import bisect_left
from collections.abc import Mapping
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from deadreckon.client import files, reports
from deadreckon.client.control import ControlClient
from deadreckon.console import actions, paging, task_list
from deadreckon.console.person import Person
from deadreckon.console.timeline import TimelineLine
from deadreckon.errors import NotFound
from deadreckon.projections.decide import last_checks, status
from deadreckon.projections.state import batches, family, memory
from deadreckon.projections.state.operation import Evidence, Operation
from deadreckon.projections.state.task import Said, Task
from deadreckon.projections.views import inbox, relatives, routes, summary, timeline, traffic, waiting
from deadreckon.schemas import commands, limits
from deadreckon.schemas.values import Payload, shorten


def _text(payload: Payload) -> str:
    text = shorten(payload.text, limits.CONSOLE_TEXT_CHARS)
    if payload != payload.without_reply:
        return f"{text}\n{traffic.WITHHELD}"
    return text if payload.blob is None else f"{text}\n[{payload.blob.size} bytes in all]"


def _arguments(args: Payload) -> list[tuple[str | None, str]]:
    """By name, so that a file's content or a command keeps its lines."""
    if isinstance(args.value, dict) and len(args.text) <= limits.CONSOLE_TEXT_CHARS:
        return [(name, Payload(value).text) for name, value in args.value.items()]
    return [(None, _text(args))]


def resume_command(task: Task, now: float) -> str | None:
    """If the task will not go on by itself."""
    unattended = task.readable and (
        status.is_unattended(task, now) or (task.life.stage == "paused" and task.leases.current is not None)
    )
    return next(iter(inbox.commands_to_go_on(task)), None) if unattended else None


def inbox_card(task: Task, item: inbox.Item, now: float, person: Person) -> dict[str, Any]:
    shown = msgspec.structs.asdict(item) | {"args": None, "owner": task.id}
    if item.op is None:
        return shown | {"resumable": actions.asks_for_resume(item) and "resume" in actions.offered(task, now, person)}
    shown["refusal"] = person.refusal(commands.Approve if item.kind == "approval" else commands.Resolve, task)
    op = task.ledger.operations[item.op]
    if item.kind == "approval" and op.request is not None:
        text = op.request.reason
    elif item.kind == "unmade":
        text = "the program has not made it"
    elif item.kind == "unknown":
        text = status.question_about(task, op, now) or op.reason
    else:
        text = f"it took effect {op.duplicates + 1} times. Remove the extra at the service, then take it off this list"
    # Uncut, since an approval covers all of them.
    args = msgspec.json.format(msgspec.json.encode(op.args.value)).decode()
    if op.args.blob is not None:
        args = f"[an excerpt of {op.args.blob.size} bytes]\n{op.args.text}"
    return shown | {"tool": op.title, "text": text, "args": args, "owner": op.owner or task.id, "partly": op.partly}


def head(task: Task, now: float, descendants: Mapping[str, Task], person: Person) -> dict[str, Any]:
    access, items, size = summary.of_access(task, now), inbox.items(task, now), limits.CONSOLE_ROWS
    asked = [(task, item) for item in items]
    asked += [(below, item) for below in descendants.values() for item in inbox.items(below, now)]
    children = sorted(relatives.children(task, now, descendants), key=lambda child: child.status == "completed")
    return {
        "row": task_list.row(task, now),
        "answer": _text(task.life.answer) if task.life.answer else None,
        "model": None if task.setup.wrapped else task.setup.model,
        "owner": task.owner,
        "pool": task.setup.pool,
        "tokens": {"input": task.memory.spent.input_tokens, "output": task.memory.spent.output_tokens},
        "cost": task.memory.spent.cost,
        "controls": actions.offered(task, now, person),
        "withdrawn": access.text if access.withdrawn else None,
        "resume": None if any(item.kind == "unattended" for item in items) else resume_command(task, now),
        "inbox": [inbox_card(whose, item, now, person) for whose, item in asked[:size]],
        "last_check_due": max((at for _, at in last_checks.owed(task)), default=None),
        "program": task.setup.program,
        "parent": task.family.parent,
        "children": {"rows": children[:size], "total": len(children)},
        "tree": relatives.totals(task),
        "waits": [wait for wait in waiting.open_waits(task) if wait.child is None][:size],
        "unread": [
            {"topic": topic, "count": len(mail), "next": timeline.brief(mail[0].content, 200)}
            for topic, mail in list(task.mail.items())[:size]
        ],
    }


def _entry(task: Task, entry: Said | memory.Turn, sent: dict[str, list[Operation]]) -> dict[str, Any]:
    if isinstance(entry, Said):
        return {"role": "user" if entry.by_person else "deadreckon", "text": _text(entry.content), "calls": []}
    calls = []
    for intent, result in zip(entry.reply.intents, entry.results, strict=True):
        op = task.ledger.operations[intent.op]
        text = None if op.result_text is None else _text(Payload(result.text))
        args = _arguments(intent.args)
        requests = paging.page(sent.get(op.id, []), None, partial(_operation, task))
        call = {"op": op.id, "tool": op.title, "state": traffic.state(task, op), "args": args, "result": text}
        calls.append(call | {"reached": traffic.reached_lines(traffic.reached(op)), "requests": requests})
    return {"role": "model", "turn": entry.reply.turn, "text": _text(entry.reply.text), "calls": calls}


def transcript(task: Task, end: int | None) -> dict[str, Any]:
    """The prompt, all of memory, and what the model has yet to read. A compaction hides nothing here."""
    size, remembered = limits.CONSOLE_TURNS, len(task.memory.entries)
    total = 1 + remembered + len(task.memory.unread)
    shown = paging.window(total, end, size)
    start, stop = max(0, shown.start - 1), shown.stop - 1
    entries: list[Said | memory.Turn] = [Said(1, task.prompt, by_person=True)] if shown.start == 0 else []
    entries += memory.entries(task, start, stop)
    entries += task.memory.unread[max(0, start - remembered) : max(0, stop - remembered)]
    sent = traffic.by_sender(task.ledger.operations.values())
    rows = [_entry(task, entry, sent) for entry in entries]
    if task.memory.compaction is not None and shown.start <= task.memory.compaction.keep_from < shown.stop:
        rows[task.memory.compaction.keep_from - shown.start]["recap"] = _text(task.memory.compaction.recap)
    return paging.described(shown, total, rows, size)


def _decisions(task: Task, op: Operation) -> list[Evidence]:
    """With those that led to its undo."""
    if (undo := task.ledger.operations.get(op.undone_by or "")) is None:
        return op.decisions
    return [*op.decisions, *(replace(each, text=f"its undo: {each.text}") for each in undo.decisions)]


def _operation(task: Task, op: Operation) -> dict[str, Any]:
    result = Payload(f"It {traffic.CUT_OFF}.") if traffic.is_cut_off(task, op) else op.receipt or Payload(op.reason)
    if op.partly and op.state != "confirmed":
        result = Payload(f"{batches.account(op)}. {op.reason}")
    return {
        "op": op.id,
        "tool": op.title,
        "state": traffic.state(task, op),
        "outside": op.external and not traffic.is_contained(op),
        "parent": op.parent,
        "name": op.name,
        "child": family.started_by(task.id, op),
        "reached": traffic.reached_lines(traffic.reached(op)),
        "attempts": len(op.attempts),
        "duplicates": op.duplicates,
        "undone_by": op.undone_by,
        "decisions": [{"time": each.at, "text": each.text} for each in _decisions(task, op)],
        "args": timeline.brief(Payload(traffic.contents(op.write)) if op.write else op.args, 200),
        "result": timeline.brief(result, 200),
    }


def ledger(task: Task, end: int | None, person: Person) -> dict[str, Any]:
    def row(op: Operation) -> dict[str, Any]:
        return _operation(task, op) | {"undo": actions.undo_for(task, op, person)}

    return paging.page(list(traffic.under_commands(task)), end, row)


def _commits(task: Task) -> list[int]:
    return [n for n, kept in task.files.snapshots.items() if not kept.saved]


def _step_label(task: Task, line: TimelineLine) -> str:
    """What was called, since what it printed may say nothing of that."""
    if (op := task.ledger.operations.get(line.op or "")) is None or op.write is not None:
        return line.text or line.type.replace("_", " ")
    asked = Payload(traffic.command_line(op)) if op.tool in routes.COMMAND_TOOLS else op.args
    return f"{op.id} {op.title}  {timeline.brief(asked, 200)}"


def steps(task: Task, lines: list[TimelineLine], end: int | None) -> dict[str, Any]:
    """Each move of the workspace's pointer after the first."""
    events = [line for line in lines if line.n is not None]

    def step(n: int) -> dict[str, Any]:
        index = bisect_left(events, n, key=lambda line: line.n or 0)
        text = next((_step_label(task, line) for line in events[index : index + 1]), "")
        return {"n": n, "time": task.files.snapshots[n].at, "text": text, "expired": task.files.snapshots[n].expired}

    return paging.page(_commits(task)[1:], end, step) | {"workspace": task.setup.has_workspace}


async def changes(client: ControlClient, task: Task, n: int, start: int) -> dict[str, Any]:
    commits, size = _commits(task), limits.CONSOLE_FILES
    if n not in commits[1:]:
        raise NotFound(f"event {n} of {task.id} changed no files")
    before = commits[commits.index(n) - 1]
    found, total = await files.diff(client, task, before, n, True, slice(start, start + size))
    rows = msgspec.to_builtins(found)
    for row in rows:
        patch = (row["patch"] or "").split("\n")
        patch = patch[next((i for i, line in enumerate(patch) if line.startswith("@@")), len(patch)) :]
        row["binary"] = row.pop("patch") is None
        row["lines"] = [shorten(line, 500) for line in patch[: limits.CONSOLE_PATCH_LINES]]
        row["more"] = len(patch) - len(row["lines"])
    command = f"deadreckon diff {task.id} {before} {n} --patch"
    return paging.described(slice(start, start + len(rows)), total, rows, size) | {"command": command}


async def report(client: ControlClient, task: Task) -> dict[str, Any]:
    whole = await reports.report(client, task.id)
    answers = {name: paging.page(getattr(whole, name), None) for name in ("files", "changes", "access", "needs")}
    return answers | {"caveats": whole.caveats, "as_of": whole.as_of, "descendants": len(whole.descendants)}
