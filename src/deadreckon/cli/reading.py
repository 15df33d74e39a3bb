"""What `list`, `show`, `events`, `inbox` and `result` do."""

from operator import attrgetter

from deadreckon.cli import views
from deadreckon.cli.terminal import duration, inform, print_bytes, print_json, print_text, results, table
from deadreckon.client.control import ControlClient
from deadreckon.errors import NotFound
from deadreckon.projections.decide import status
from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Task
from deadreckon.projections.views.listing import TaskBrief
from deadreckon.storage.jsonable import as_text, jsonable

_CLOSING_SECONDS = 2.0


async def _entries(client: ControlClient) -> list[TaskBrief]:
    """By id, so that ties come in one order whether or not there is a catalog."""
    return sorted(await client.entries(), key=attrgetter("id"))


async def list_tasks(client: ControlClient, as_json: bool) -> None:
    tasks = sorted(await _entries(client), key=attrgetter("updated"), reverse=True)
    now = client.context.machine.now()
    if as_json:
        print_json([task.overview() for task in tasks])
    elif tasks:
        rows = [
            (t.id, "erased" if t.erased else t.status, t.turns, f"{duration(now - t.updated)} ago", t.prompt)
            for t in tasks
        ]
        print_text(table(("ID", "STATUS", "TURNS", "UPDATED", "PROMPT"), rows, 64))
    else:
        inform("There are no tasks yet. Start one with: deadreckon run PROMPT --model MODEL")


async def show(client: ControlClient, task_id: str, as_json: bool) -> None:
    task = await client.task(task_id)
    shown = await client.summary(task)
    if as_json:
        print_json(shown)
        return
    print_text(views.details(shown))
    if task.setup.pool is None and task.leases.current is None and shown.status == "waiting" and task.readable:
        print_text(f"\nGo on with: deadreckon resume {task.id}")


async def events(client: ControlClient, task_id: str, follow: bool, as_json: bool) -> None:
    log, replayed = client.context.log, Task(task_id)
    await client.task(task_id)
    async with log.following(task_id), log.open(task_id) as live:
        while True:
            async for page in log.history(task_id, replayed.chain.seq):
                for stored in page:
                    if (event := chain.accept(replayed, stored.seq, stored.data)) is None:
                        inform(f"stream message {stored.seq} is a stray: {replayed.chain.strays[-1].reason}")
                    elif as_json:
                        print_bytes(event.data.replace(b"\n", b" ") + b"\n")
                    else:
                        print_text(f"{event.envelope.time.astimezone():%H:%M:%S} {views.event_line(replayed, event)}")
            ended = status.standing(replayed, client.context.machine.now()).status in status.FINISHED
            if not follow or (ended and replayed.leases.current is None):
                return
            await live.changed(replayed.chain.seq, _CLOSING_SECONDS if ended else None)
            if ended and live.state.chain.seq == replayed.chain.seq and not replayed.ledger.in_flight:
                return


async def inbox(client: ControlClient, as_json: bool) -> None:
    tasks = await _entries(client)
    now = client.context.machine.now()
    items = [item for task in tasks for item in task.items(now)]
    items.sort(key=lambda item: item.age_seconds, reverse=True)
    if as_json:
        print_json(items)
    else:
        print_text("\n\n".join(map(views.inbox_item, items)) or "Nothing needs a person.")


async def result(client: ControlClient, task_id: str, op_id: str, as_json: bool) -> None:
    op = (await client.task(task_id)).ledger.operations.get(op_id)
    if op is None or (payload := op.receipt or op.printed) is None:
        raise NotFound(f"{task_id} has no result for {op_id}. See its operations with: deadreckon show {task_id}")
    if as_json:
        print_json(jsonable(await client.context.unpack(task_id, payload, "read")))
        return
    data = await client.context.unpack_bytes(task_id, payload, "read")
    if results().isatty():
        print_text(as_text(data))
    else:
        print_bytes(data)
