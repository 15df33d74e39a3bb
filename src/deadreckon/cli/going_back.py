"""What `rewind` and `fork` do: record the step, have the files brought back, and say what stands outside."""

import os
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from deadreckon.cli import running, session, setups, views
from deadreckon.cli.terminal import inform, print_json, print_text, reserve_stdout
from deadreckon.client.control import ControlClient
from deadreckon.config.settings import anchored_model
from deadreckon.errors import Refused
from deadreckon.log.task_log import check_id
from deadreckon.projections.state import memory, rewinding
from deadreckon.projections.state.operation import BY_HAND, Operation
from deadreckon.projections.state.task import Task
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


class _Step(NamedTuple):
    task_id: str
    headline: str
    standing: list[OutsideAction]


def _may_outlast_its_undo(task: Task, op: Operation) -> bool:
    """A tool's undo answers for one receipt, and a person's for every duplicate."""
    irreversible = task.authority.reach.get(op.tool, Reach()).reversible is False
    return irreversible or (op.duplicates > 0 and op.undone_by != BY_HAND)


def _standing(task: Task, at: int) -> list[OutsideAction]:
    return [
        OutsideAction(
            op.id,
            op.tool,
            op.args.value,
            op.state,
            f"deadreckon undo {op.owner or task.id} {op.id}" if rewinding.can_undo(task, op) else None,
            f"{memory.call_text(op)}: {rewinding.fate(task, op)}" + ("; some of it may stand" if op.undone_by else ""),
        )
        for op in rewinding.outside_since(task, at)
        if op.state in ("confirmed", "attempted", "unknown")
        and (op.undone_by is None or _may_outlast_its_undo(task, op))
    ]


def rewind(task_id: str, at: int, note: str, **how: Any) -> int:
    async def step(client: ControlClient) -> _Step:
        await client.task(task_id)  # ends the lease of a worker that is dead
        await client.command(Rewind, task_id, to=at, note=note)
        return _Step(task_id, f"rewound to event {at}", _standing(await client.task(task_id), at))

    return _go_back(step, **how)


def fork(
    task_id: str, at: int | None, new_id: str, workspace: str | None, model: str | None, note: str, **how: Any
) -> int:
    async def step(client: ControlClient) -> _Step:
        parent, folder = await client.task(task_id), None
        if workspace is not None:
            folder = str(setups.workspace_folder(workspace, client.context.home.path))
            if os.path.exists(folder) and os.listdir(folder) and new_id not in await client.ids():
                raise Refused(f"{folder} is not empty. Name a new or empty folder for the fork.")
        position, masked = at or parent.chain.n, client.context.log.mask.value(note)
        spec = model and anchored_model(model)
        request = Fork(task_id, position, check_id(new_id), folder, masked, client.context.named_store, spec)
        await client.ask_control(request, type(None))
        parent = await client.task(task_id)
        if parent.leases.current is not None or any(op.state == "intended" for op in parent.ledger.open.values()):
            inform(f"{task_id} may go on acting, and {new_id} will not hear of it. To prevent that, stop {task_id}.")
        return _Step(new_id, f"forked from {task_id} at event {position}", _standing(parent, position))

    return _go_back(step, **how)


def _go_back(
    take: Callable[[ControlClient], Awaitable[_Step]], actor: str | None, then_resume: bool, as_json: bool
) -> int:
    async def go(client: ControlClient) -> tuple[str, int]:
        step = await take(client)
        lines = [f"{step.task_id}: {step.headline}"]
        lines.append("These outside actions are not taken back:" if step.standing else "Nothing stands outside since.")
        for action in step.standing:
            lines += [f"  {' '.join(action.text.split())}", *([f"    {action.undo}"] if action.undo else [])]
        (inform if as_json or then_resume else print_text)("\n".join(lines))
        if (snapshot := (await client.task(step.task_id)).files.snapshot) is not None and snapshot.git_only:
            inform("That point has no snapshot. Git rebuilds it without ignored files, stashes or other branches.")
        return step.task_id, 0 if then_resume else await _bring_files_back(client, step, as_json)

    reserve_stdout()
    task_id, exit_status = session.with_client(go, actor=actor)
    return running.resume(task_id, setups.Flags(as_json=as_json)) if then_resume else exit_status


async def _bring_files_back(client: ControlClient, step: _Step, as_json: bool) -> int:
    async with running.hosting(client, step.task_id) as follower:
        task = follower.task
        summary = await client.summary(task)
    if as_json:
        print_json(asdict(summary) | {"still_standing": step.standing})
    for item in summary.inbox:
        inform(views.inbox_item(item))
    if task.leases.recovery_wanted:
        inform(f"{views.headline(summary)}\nIts files may not be back yet. To go on: deadreckon resume {task.id}")
        return running.EXIT_STATUS.get(summary.status) or running.NOT_FINISHED
    if task.files.path is not None:
        inform(f"Its files are in {task.files.path}.")
    resume = "" if task.life.answer else f"deadreckon resume {task.id}, or "
    inform(f"To go on: {resume}deadreckon send {task.id} TEXT --resume")
    return 0
