"""Tasks as text for people."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from deadreckon.cli.terminal import inform, print_bytes, print_text, table
from deadreckon.projections.state.batches import spelt
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import timeline, traffic
from deadreckon.projections.views.inbox import Item
from deadreckon.projections.views.summary import OperationSummary, Summary
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.gateway import Ref
from deadreckon.schemas.limits import LISTED_ITEMS
from deadreckon.schemas.values import Payload, shorten
from deadreckon.schemas.wording import counted, dollars, duration, escaped_line, noted, some_of

if TYPE_CHECKING:
    from deadreckon.client.decisions import Stopping
    from deadreckon.projections.audit.verification import Action

_BATCH_ITEMS = 50


def _hanging(text: str) -> str:
    """Its further lines get a bar, so that none passes for a command or a fact of ours."""
    return "\n    | ".join(text.splitlines())


def event_line(task: Task, event: Event, label: str | None = None) -> str:
    return f"{event.envelope.n:>4} {label or event.envelope.type:<21}{timeline.describe(task, event)}".rstrip()


def print_event(task: Task, event: Event | None, *, as_json: bool) -> None:
    if event is None:
        inform(f"stream message {task.chain.strays[-1].seq} is a stray: {task.chain.strays[-1].reason}")
    elif as_json:
        print_bytes(event.data.replace(b"\n", b" ") + b"\n")
    else:
        print_text(f"{event.envelope.time.astimezone():%H:%M:%S} {event_line(task, event)}")


def inbox_item(item: Item) -> str:
    lines = [f"{item.task}, {duration(item.age_seconds)} ago: {_hanging(item.text)}"]
    lines += [f"    - {' '.join(evidence.split())}" for evidence in item.evidence]
    for each in item.items[:_BATCH_ITEMS]:
        lines.append(f"    {each.number:>4}  {'happened' if each.happened else '?':<8}  {escaped_line(each.text)}")
    if item.items[_BATCH_ITEMS:]:
        lines.append(f"    and {len(item.items) - _BATCH_ITEMS} more items; --json has all")
    lines += [f"  {command}" for command in item.commands]
    lines += [f"  Hint: {escaped_line(item.hint)}"] if item.hint else []
    return "\n".join([*lines, *(f"    {line}" for line in (item.toml or "").splitlines())])


def inbox_items(task_id: str, items: list[Item]) -> list[str]:
    """A task's own, and the first few of those below it."""
    own, below = [item for item in items if item.task == task_id], [item for item in items if item.task != task_id]
    more = (
        [f"The tasks below it have {len(below) - LISTED_ITEMS} more. See: deadreckon inbox"]
        if below[LISTED_ITEMS:]
        else []
    )
    return [*map(inbox_item, [*own, *below[:LISTED_ITEMS]]), *more]


def tally(states: Iterable[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(states).most_common())


def headline(summary: Summary) -> str:
    return f"{summary.id}: {summary.status}" + (f": {_hanging(summary.reason)}" if summary.reason else "")


def _outcome(op: OperationSummary) -> str:
    marks = [f"DUPLICATED {op.duplicates}x"] if op.duplicates else []
    marks += [f"items {spelt(op.items_done)} of {op.items} happened"] if op.items_done else []
    marks += ["a part happened"] if op.partly and not op.items_done else []
    marks += [f"undone by {op.undone_by}"] if op.undone_by else []
    marks += [f"inherited from {op.owner}"] if op.owner else []
    result = op.reason or (Payload(op.receipt).text if op.state == "confirmed" else "")
    result = f"child {op.child}" if op.child else result
    return "; ".join([*marks, "it left no doubt" if op.cut_off else result])


def title(op: "OperationSummary | Action") -> str:
    return f"{op.request.method} {op.request.url}" if op.request else op.tool


def state(op: "OperationSummary | Action") -> str:
    if op.cut_off:
        return "cut off"
    return op.plain_state if isinstance(op, OperationSummary) else "partly" if op.partly else op.state


def _ledger_row(op: OperationSummary) -> tuple[object, ...]:
    tool = f"undo {op.undoes}" if op.undoes else f"revoke {op.tool}" if op.revokes else op.tool
    return op.id, tool, state(op), op.attempts, Payload(op.args).text, _outcome(op)


def _under_command(op: OperationSummary) -> Iterator[str]:
    """Outside the table, whose cells would cut a URL short."""
    yield from traffic.reached_lines(op.reached)
    if op.request is not None:
        attempts = f", {op.attempts} attempts" if op.attempts > 1 else ""
        yield noted(f"{op.id} {title(op)}  {state(op)}{attempts}", shorten(_outcome(op), 200))
        yield from (f"  {traffic.ref_text(Ref(**ref))}" for ref in op.request.refs)


def _without_long_maps(operations: list[OperationSummary]) -> tuple[list[OperationSummary], list[str]]:
    """Of each, only the first few items that did not simply succeed, and a line that counts them all."""
    maps = defaultdict(list)
    for op in operations:
        maps[op.batch].append(op)
    hidden, lines = set[str](), []
    for name, items in maps.items():
        if name is not None and items[LISTED_ITEMS:]:
            odd = [op for op in items if op.state != "confirmed" or op.duplicates or op.undone_by]
            shown = sorted(odd, key=lambda op: op.state != "unknown")[:LISTED_ITEMS] or items[:1]
            hidden |= {op.id for op in items} - {op.id for op in shown}
            states = tally("started" if op.child else state(op) for op in items)
            lines.append(f"map {escaped_line(name)}: {states}. Listed: {len(shown)} of {len(items)}; --json has all.")
    return [op for op in operations if op.id not in hidden], lines


def ledger(operations: list[OperationSummary]) -> str:
    operations, maps = _without_long_maps(operations)
    rows = [_ledger_row(op) for op in operations if op.parent is None]
    drawn = iter(table(("OP", "TOOL", "STATE", "ATTEMPTS", "ARGUMENTS", "RESULT"), rows, 48).split("\n"))
    lines = [next(drawn)]
    for op in operations:
        lines += [next(drawn)] if op.parent is None else []
        lines += [f"  {escaped_line(line)}" for line in _under_command(op)]
    return "\n".join([*lines, *maps])


def _children(summary: Summary) -> str:
    """Those that may need a person come first."""
    order = "needs_decision", "completed_with_doubts", "failed", "running", "waiting", "stopped", "completed"
    children = sorted(summary.children, key=lambda child: order.index(child.status))
    rows = [(c.id, c.op, c.name or c.program or "agent", c.status, c.reason) for c in children[:LISTED_ITEMS]]
    lines = [table(("CHILD", "OP", "NAME", "STATUS", "REASON"), rows, 64)]
    if children[LISTED_ITEMS:]:
        lines.append(
            f"children: {tally(c.status for c in children)}. Listed: {LISTED_ITEMS} of {len(children)}; --json has all."
        )
    return "\n".join(lines)


def _place_and_waits(summary: Summary) -> Iterator[str]:
    if summary.parent is not None:
        yield f"parent     {summary.parent}"
    if (tree := summary.tree) is not None:
        used = [f"{counted(tree.descendants, 'task')} below it", f"in all {counted(tree.turns, 'turn')}"]
        used += [] if tree.cost is None else [dollars(tree.cost)]
        yield f"tree       {', '.join([*used, *([counted(tree.doubts, 'doubt')] if tree.doubts else [])])}"
    waits = sorted(summary.waits, key=lambda wait: wait.child is not None)
    for wait in waits[:LISTED_ITEMS]:
        until = f", until {wait.until.astimezone():%Y-%m-%d %H:%M:%S %Z}" if wait.until else ""
        yield f"wait       {escaped_line(wait.text)}{until}"
    if waits[LISTED_ITEMS:]:
        yield f"wait       and {len(waits) - LISTED_ITEMS} more"
    if (due := summary.last_check_due) is not None:
        owed = some_of([op.id for op in summary.operations if op.last_check_due])
        yield f"last check of {owed} for a duplicate is still owed, due {due.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    for topic, count in summary.unread.items():
        yield f"unread     {counted(count, 'message')} {f'on the topic {topic}' if topic else 'with no topic'}"


def _tokens(summary: Summary) -> str:
    cached = f" ({summary.cached_tokens} cached)" if summary.cached_tokens else ""
    reasoning = f" ({summary.reasoning_tokens} reasoning)" if summary.reasoning_tokens else ""
    return f"{summary.tokens['input']} tokens in{cached}, {summary.tokens['output']} out{reasoning}"


def details(summary: Summary) -> str:
    kind = "program" if summary.program else "command" if summary.wrapped else "prompt"
    lines = [headline(summary), f"{kind:<11}{_hanging(summary.prompt)}"]
    turns = counted(summary.turns, "turn")
    if summary.turns or kind == "prompt":
        lines.append(f"model      {summary.model}, {turns}, {_tokens(summary)}")
    lines += [f"cost       {dollars(summary.cost)}"] if summary.cost is not None else []
    lines += _place_and_waits(summary)
    if (origin := summary.forked_from) is not None:
        lines.append(f"fork of    {origin.task}, at event {origin.at}")
    if summary.workspace is not None:
        lines.append(f"workspace  {summary.workspace}")
    if (snapshot := summary.snapshot) is not None:
        entries = counted(snapshot.entries, "entry", "entries")
        lines.append(f"snapshot   {snapshot.id[:12]}, {entries}, {snapshot.size} bytes")
        lines += [f"skipped    {escaped_line(path)}" for path in snapshot.skipped]
        lines += [f"unstable   {escaped_line(path)}" for path in snapshot.unstable]
    lines += [f"access     withdrawn: {summary.access.text}"] if summary.access.withdrawn else []
    lines += [f"saved      {command}" for command in summary.saved]
    if summary.skipped_messages:
        lines.append(f"strays     stream messages {summary.skipped_messages[:20]} are not part of the chain")
    lines += [f"{job.id:<10} {job.text}: {escaped_line(job.command)}" for job in summary.jobs]
    blocks = ["\n".join(lines), *([ledger(summary.operations)] if summary.operations else [])]
    blocks += [_children(summary)] if summary.children else []
    blocks += [summary.answer] if summary.answer else []
    return "\n\n".join([*blocks, *inbox_items(summary.id, summary.inbox)])


def of_stop(stopping: "Stopping") -> str:
    lines = [f"{stopping.id}: {stopping.status}"]
    lines += [f"below it: {tally(each.status for each in stopping.descendants)}"] if stopping.descendants else []
    tasks = [("", stopping), *((f"{each.id} ", each) for each in stopping.descendants)]
    for whose, op in ((whose, op) for whose, task in tasks for op in task.in_flight):
        now_is = "is still under way, and cannot be called back" if op.state == "attempted" else f"is now {state(op)}"
        lines.append(f"was in flight: {whose}{op.id} {title(op)}, which {'left no doubt' if op.cut_off else now_is}")
    lines += [f"ended: {whose}{job.id} ({job.command})" for whose, task in tasks for job in task.ended]
    running = [f"{whose}{job.id} ({job.command})" for whose, task in tasks for job in task.still_running]
    lines += [f"still running: {each}" for each in running or ["no jobs"]]
    if stopping.access.withdrawn:
        lines.append(f"access withdrawn: {stopping.access.text}")
        # A revoke acts at the service, so one for each tool will do.
        revokes = {command.split()[-1]: command for _, task in reversed(tasks) for command in task.access.revoke}
        lines += [f"to withdraw a tool's access at its service: {command}" for command in revokes.values()]
    return "\n".join(map(escaped_line, lines))
