"""Takes a task back to an earlier event, by a rewind or a fork, and says what stands outside since."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from deadreckon.client import setups
from deadreckon.client.control import ControlClient
from deadreckon.config.settings import anchored_model
from deadreckon.errors import Refused
from deadreckon.log.task_log import check_id
from deadreckon.projections.state import memory, rewinding
from deadreckon.projections.state.family import FINISHED
from deadreckon.projections.state.operation import BY_HAND, Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import traffic
from deadreckon.runtime import descendants
from deadreckon.schemas.commands import Rewind
from deadreckon.schemas.contracts import Reach
from deadreckon.schemas.work import Fork


class OutsideAction(Struct, frozen=True):
    """An outside action since the point that was gone back to."""

    op: str
    tool: str
    args: Any
    state: str
    undo: str | None
    """The command that compensates for it."""
    text: str
    parent: str | None = None
    """Of a request: the command that sent it."""
    task: str = ""
    """Whose operation it is: the task's own, or that of one below it."""


def _may_outlast_its_undo(task: Task, op: Operation) -> bool:
    """A tool's undo answers for one receipt, and a person's for every duplicate."""
    irreversible = task.authority.reach.get(op.tool, Reach()).reversible is False
    return irreversible or (op.duplicates > 0 and op.undone_by != BY_HAND)


def _text(task: Task, op: Operation) -> str:
    parts = [f"{memory.call_text(op)}: {rewinding.fate(task, op)}"]
    parts += [f"it {traffic.ref_text(ref)}" for ref in (op.write.refs if op.write else ())]
    parts += [f"it connected to {', '.join(names)}"] if (names := traffic.connected_to(op)) else []
    return "; ".join([*parts, *(["some of it may stand"] if op.undone_by else [])])


def still_standing(root: Task, at: int, below: Mapping[str, Task] | None = None) -> list[OutsideAction]:
    own = [(root, op) for op in rewinding.outside_since(root, at)]
    return [
        OutsideAction(
            op.id,
            op.tool,
            op.args.value,
            op.state,
            f"deadreckon undo {op.owner or task.id} {op.id}" if rewinding.can_undo(task, op) else None,
            _text(task, op) if task is root else f"{task.id} {_text(task, op)}",
            op.parent,
            task.id,
        )
        for task, op in (*own, *rewinding.outside_below(root, at, below or {}))
        if traffic.may_stand(task, op) and (op.undone_by is None or _may_outlast_its_undo(task, op))
    ]


async def rewind(client: ControlClient, task_id: str, to: int, note: str = "") -> list[OutsideAction]:
    """What still stands outside. The files come back once a worker has the task."""
    await client.command(Rewind, task_id, to=to, note=note)
    return await _recorded(client, task_id, await client.task(task_id), to)


async def fork(
    client: ControlClient,
    task_id: str,
    new_id: str,
    at: int | None = None,
    workspace: str | None = None,
    model: str | None = None,
    note: str = "",
) -> tuple[int, list[OutsideAction]]:
    """The position that it was forked at, and what stands outside since. The files come as for a rewind."""
    context, parent, folder = client.context, await client.task(task_id), None
    if workspace is not None:
        folder = str(setups.workspace_folder(workspace, context.home.path))
        if os.path.exists(folder) and os.listdir(folder) and new_id not in await client.ids():
            raise Refused(f"{folder} is not empty. Name a new or empty folder for the fork.")
    at = parent.chain.n if at is None else at
    note, model = context.log.mask.value(note), model and anchored_model(model)
    await client.ask_control(Fork(task_id, at, check_id(new_id), folder, note, context.named_store, model), type(None))
    parent = await client.task(task_id)
    has_more_to_do = any(op.state == "intended" for op in parent.ledger.open.values())
    has_child_at_work = any(child.status not in FINISHED for child in parent.family.unfinished.values())
    if parent.leases.current is not None or has_more_to_do or has_child_at_work:
        client.notify(f"{task_id} may go on acting, and {new_id} will not hear of it. To prevent that, stop {task_id}.")
    return at, await _recorded(client, new_id, parent, at)


async def _recorded(client: ControlClient, task_id: str, past: Task, at: int) -> list[OutsideAction]:
    if (snapshot := (await client.task(task_id)).files.snapshot) is not None and snapshot.git_only:
        client.notify("That point has no snapshot. Git rebuilds it without ignored files, stashes or other branches.")
    below = await descendants.of(client.context.log, past)
    for erased in (each for each in below.values() if each.life.erasure is not None):
        client.notify(f"{erased.id}, a task below {past.id}, was erased. What it did outside is not listed.")
    return still_standing(past, at, below)
