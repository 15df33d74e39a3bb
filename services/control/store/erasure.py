"""The janitor's other duty: removing all of a task. The tombstone comes first, so a second try can finish the first."""

from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path

from deadreckon import fault_points
from deadreckon.bus.ports import Stream
from deadreckon.errors import Damaged, Refused, StoreError
from deadreckon.host import traces
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import commands, retention, tree
from deadreckon.projections.state import memory
from deadreckon.projections.state.task import Task
from deadreckon.runtime import descendants
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas.work import Erase, Erased
from deadreckon.services.control.store import janitor, sharing
from deadreckon.services.control.store.access import StoreAccess
from deadreckon.services.control.store.keys import Keys
from deadreckon.storage import disk_names, files, locations
from deadreckon.storage.repository import Repository
from deadreckon.storage.store import FolderStore, Store

AsOnlyJanitor = Callable[[], AbstractAsyncContextManager[None]]


def _tombstone(request: Erase, now: float, task: Task) -> ev.TaskErased | None:
    if task.life.erasure is not None:
        return None
    commands.require_reason(request.note)
    if task.readable and not retention.is_at_rest(task, now):
        raise Refused(f"{task.id} is not at rest. Stop it first, and let it end: deadreckon stop {task.id} --all")
    if (unknown := retention.unknowns(task)) and not request.despite_unknowns:
        raise Refused(
            f"{task.id}: {memory.named(unknown)} may have happened, and nobody could settle that after an erasure. "
            "Resolve it first, or pass --despite-unknowns."
        )
    return retention.tombstone(task, request.note)


def _list_own_objects(store: Store, task: str, keys: Keys, known_blobs: Collection[str], doomed: Path) -> None:
    """Only the key tells them from another deployment's, so the list is kept for a try that comes after the key."""
    try:
        key, shared = keys.get(task)
    except Damaged:
        return
    if names := [*Repository(store, task, key).own_objects(known_blobs), *locations.base_prefixes(shared).values()]:
        files.write_file(doomed, "\n".join(names).encode())


def _doomed(context: Context, task: str) -> Path:
    """Lists its objects, and the prefixes of its bases."""
    return context.home.keys / "erasing" / disk_names.name_of(task)


def _lines(doomed: Path) -> list[str]:
    return doomed.read_text().splitlines() if doomed.exists() else []


def release_bases(context: Context, access: StoreAccess, tasks: Collection[str]) -> tuple[int, list[str]]:
    """The last step, for many at once, since it reads every key. Gives the objects removed, and who still holds any."""
    lists = [_doomed(context, task) for task in tasks]
    released = access.bases.remove_unheld(name for each in lists for name in _lines(each) if name.endswith("/"))
    access.bases.forget(set(tasks))
    for each in lists:
        each.unlink(missing_ok=True)
    return released


def _empty(store: Store, task: str, doomed: Path, now: float) -> int:
    names = [name for name in _lines(doomed) if not name.endswith("/")]
    for name in names:
        store.delete(name)
    janitor.remove_litter(store, task, now)
    if isinstance(store, FolderStore):
        for part in (*locations.PARTS, ""):
            store.remove_if_empty(locations.task_prefix(task) + part)
    return len(names)


async def erase(
    context: Context, request: Erase, actor: str, stream: Stream, access: StoreAccess, as_only_janitor: AsOnlyJanitor
) -> Erased:
    """With the tasks below it, which have copies of its files and words. `stream` is the janitor's own way to it."""
    async with context.log.open(request.task) as task:
        below, events, objects = await descendants.of(context.log, task.state), 0, 0
    await context.machine.in_thread(lambda: access.store)
    for each in (task.state, *below.values()):  # so that a refusal leaves the whole tree
        _tombstone(request, context.machine.now(), each)
    holders: set[str] = set()
    # Children first: only its parent's log names a child, for a second try.
    for task_id in (*reversed(below), request.task):
        async with as_only_janitor(), context.log.open(task_id) as doomed:
            await _set_tombstone(context, doomed, request, actor)
            try:
                await context.machine.in_thread(partial(_hand_on_no_more, access, task_id))
                erased = await clear(context, doomed.state, stream, access)
                of_bases, held_by = await context.machine.in_thread(partial(release_bases, context, access, [task_id]))
            except StoreError as error:
                again = "it" if task_id == request.task else request.task
                left = f"the key and the objects of {task_id} are still there"
                raise StoreError(f"{left}, so erase {again} again: {error}") from error
            finally:
                await context.machine.in_thread(partial(traces.erase, context.home, {task_id}))
        events, objects = events + erased.events, objects + erased.objects + of_bases
        holders.update(held_by)
    return Erased(request.task, events, objects, tuple(below), tuple(sorted(holders - {request.task, *below})))


def _hand_on_no_more(access: StoreAccess, task: str) -> None:
    with suppress(Damaged):
        access.bases.hand_on_no_more(access.keys.get(task)[1])


async def _release_parent(context: Context, parent_id: str | None, child_id: str, actor: str) -> None:
    """It must not wait for a child that is gone."""

    def news(parent: Task) -> ev.ChildChanged | None:
        if not parent.readable or (child := parent.family.unfinished.get(child_id)) is None:
            return None
        return tree.given_up(child, "it was erased")

    if parent_id is not None:
        async with context.log.open(parent_id, must_exist=False) as parent:
            await parent.append(actor, news)


async def _set_tombstone(context: Context, task: TaskLog, request: Erase, actor: str) -> None:
    _tombstone(request, context.machine.now(), task.state)  # it may have been continued meanwhile
    # Before the tombstone, which names no parent, and after it, since news of the child may come between.
    release = partial(_release_parent, context, task.state.family.parent, task.state.id, actor)
    await release()
    await task.append(actor, partial(_tombstone, request, context.machine.now()))
    await release()


async def clear(context: Context, state: Task, stream: Stream, access: StoreAccess) -> Erased:
    """Removes the key, the events and the objects of a task that has its tombstone. `release_bases` follows."""
    log, store, keys, events = context.log, access.store, access.keys, 0
    tombstone = state.life.erasure
    assert tombstone is not None
    doomed, outage = _doomed(context, state.id), None
    try:
        if not sharing.is_also_the_originals(context, state.id):
            blobs = await janitor.referenced_blobs(context, state.id)
            await context.machine.in_thread(partial(_list_own_objects, store, state.id, keys, blobs, doomed))
        await context.machine.in_thread(partial(keys.destroy, state.id))
    except StoreError as error:  # what the log holds need not wait for the store
        outage = error
    async for page in log.history(state.id):
        for stored in (each for each in page if each.data != tombstone.data):
            with fault_points.around("removal"):
                await log.until_answered(partial(stream.remove, stored.seq, overwrite=state.life.pruned is None))
            events += 1
    if outage is not None:
        raise outage
    objects = await context.machine.in_thread(partial(_empty, store, state.id, doomed, context.machine.now()))
    return Erased(state.id, events, objects)
