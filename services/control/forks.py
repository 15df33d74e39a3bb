"""Makes a fork. It has its own keys to all that it needs, so it outlives its parent's clean-up and erasure."""

from functools import partial
from pathlib import PurePosixPath

import msgspec
from msgspec.structs import replace

from deadreckon.errors import Refused
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import commands
from deadreckon.projections.state import forking, rewinding
from deadreckon.projections.state.task import Task
from deadreckon.runtime import descendants
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Setup, Snapshot
from deadreckon.schemas.work import Fork
from deadreckon.services.control.store.access import StoreAccess
from deadreckon.storage import payloads


def _setup(parent: Task, request: Fork) -> Setup:
    setup = commands.checked(replace(parent.setup, model=request.model)) if request.model else parent.setup
    if setup.own_loop != parent.setup.own_loop:
        raise Refused(f"a fork of {parent.id} cannot change between our loop and a program's")
    if not setup.has_workspace:
        if request.workspace is not None:
            raise Refused(f"{parent.id} has no workspace, so its fork can have none")
        return setup
    if request.workspace is not None:
        if parent.files.snapshot is None:
            raise Refused(f"{parent.id} has no snapshot yet to put in {request.workspace}. Leave the folder out.")
        if setup.workspace is not None and PurePosixPath(request.workspace).is_relative_to(setup.workspace):
            raise Refused(
                f"{request.workspace} lies in the workspace of {parent.id}, whose restores would replace it. "
                f"Name a folder outside {setup.workspace}."
            )
        return commands.checked(replace(setup, workspace=request.workspace, source=None))
    # A source is read only by a task that has no snapshot.
    source = f"fork:{parent.id}" if parent.files.snapshot else setup.source or setup.workspace
    return commands.checked(replace(setup, workspace=None, source=source))


def _copy(
    store: StoreAccess, bodies: list[ev.Body], snapshot: Snapshot | None, parent: Task, new: str, owner: str
) -> Snapshot | None:
    store.keys.create(new)
    source, target = store.repository(parent.id), store.repository(new)
    for blob in payloads.blobs_named_in(msgspec.json.encode(bodies)):
        target.put_blob(source.get_blob(blob), blob)
    return snapshot and store.hand_over(snapshot, parent, new, owner)


async def fork(context: Context, parent: Task, child: TaskLog, request: Fork, actor: str, store: StoreAccess) -> None:
    """No clean-up may run meanwhile. Asked again, it finishes a fork that was cut off."""
    origin, state = ev.Origin(parent.id, request.at), child.state
    if state.exists and (state.origin != origin or state.owner != actor):
        raise Refused(f"there is a task {state.id} already. Choose another id.")
    if state.exists and request.workspace not in (None, state.setup.workspace):
        raise Refused(f"there is a task {state.id} already, with another workspace. Choose another id.")
    if state.exists and state.life.stage != "forking":
        return
    if (above := parent.family.parent) is not None:
        raise Refused(
            f"{parent.id} is a child of {above}, and a fork would be free of that task's limits, stops and authority. "
            f"Rewind it instead, or take its files: deadreckon restore {parent.id} --to DIR"
        )
    below = await descendants.of(context.log, parent)
    commands.require_whole_record(parent, request.at)
    submitted = ev.TaskSubmitted(parent.prompt, parent.prompt_hash, _setup(parent, request), origin)
    parts, forked = forking.bequest(parent, request.at, rewinding.lines_of_descendants(parent, request.at, below))
    files_at = rewinding.files_position(parent, request.at)
    original = None if files_at is None else parent.files.snapshots[files_at].snapshot
    snapshot = await context.machine.in_thread(
        partial(_copy, store, [*parts, forked], original, parent, state.id, actor)
    )

    def unless_taken(body: ev.Body, task: Task) -> ev.Body | None:
        if task.exists and task.origin != origin:
            raise Refused(f"there is a task {task.id} already. Choose another id.")
        return None if body is submitted and task.exists else body

    for body in (submitted, *parts, replace(forked, snapshot=snapshot, note=request.note)):
        await child.append(actor, partial(unless_taken, body))
