"""The janitor: the only code that removes anything from the store.

It is safe beside writers because it says in the log what is to go before it looks at what is needed. A snapshot that
was begun before that event cannot be committed after it, and one begun after it relies on nothing that it names.
"""

import logging
import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio

from deadreckon.errors import Damaged, DeadreckonError, Refused
from deadreckon.projections import dispatch, retention
from deadreckon.projections.task import Task
from deadreckon.runtime.context import Context
from deadreckon.runtime.log import TaskLog
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.work import Clean, Cleaned
from deadreckon.snapshots import tree, upkeep
from deadreckon.storage import files
from deadreckon.storage.repository import Repository

logger = logging.getLogger(__name__)
T = TypeVar("T")

ACTOR = "janitor"
SCRUB_SECONDS = 30 * 86_400
_CHECK_SECONDS = 60.0
_BLOB_REFERENCE = re.compile(rb'"blob":\{"id":"([0-9a-f]{64})"')


class Cleanup:
    """One pass over one task. It may be killed at any point; the next pass takes up what it left."""

    def __init__(self, context: Context, task: TaskLog, repository: Repository, request: Clean) -> None:
        self._context, self._task, self._repository, self._request = context, task, repository, request
        self._now = context.machine.now()
        self._old = self._now - request.retention.grace_seconds
        self._marks = upkeep.Marks(repository)

    async def _do(self, function: Callable[..., T], *arguments: object) -> T:
        return await self._context.machine.in_thread(partial(function, *arguments))

    async def _mark(self, without: tuple[int, ...] = ()) -> None:
        # The state first, then the listing: a pack that is listed and not retired is then sure to stay.
        await self._task.refresh()
        retired, kept = set(self._task.state.retired), retention.kept_ids(self._task.state, without)
        await self._do(partial(self._repository.refresh_index, retired, thorough=True))
        await self._do(self._marks.add, kept)

    async def run(self) -> Cleaned:
        state, repository, request = self._task.state, self._repository, self._request
        if not state.readable:
            raise Refused(f"the log of {state.id} cannot be read, so nobody knows what it needs. See: deadreckon show")
        expiring = retention.expiring(state, request.retention, self._now)
        try:
            await self._mark(without=expiring)
        except Damaged:
            if request.scrub and not request.dry_run:
                await self._retire_damaged()
            raise
        live, before = self._marks.objects, repository.stored_bytes
        missing = sum(object_id not in repository.index for object_id in live)
        damaged = await self._do(upkeep.damaged_packs, repository, live) if request.scrub else []
        damage = [f"pack {pack} is damaged" for pack in (*repository.unreadable, *damaged)]
        damage += [f"{missing} objects that snapshots need are missing"] if missing else []
        blobs, epoch = await self._do(repository.store.listing, f"{repository.prefix}blobs/"), state.epoch
        at_rest = state.lease is None and state.exchange_over
        referenced = await self._referenced_blobs()
        damage += await self._do(self._damaged_blobs, referenced) if request.scrub else []
        orphans = [
            name for name, each in blobs.items() if name[-64:] not in referenced and each.written_at <= self._old
        ]
        orphans = orphans[: limits.CLEANUP_OBJECTS] if at_rest else []
        # A damaged pack is retired too, so that the next checkpoint stores its contents anew.
        packs = [*damaged, *upkeep.wasteful_packs(repository, live, self._old)]
        packs = [pack for pack in dict.fromkeys(packs) if pack not in state.retired][: limits.CLEANUP_OBJECTS]
        if request.dry_run:
            going = (state.retired | set(packs)) & repository.listed.keys()
            moved = sum(
                repository.index[i].length for i in live if i in repository.index and repository.index[i].pack in going
            )
            freed = sum(repository.listed[pack].size for pack in going) - moved
            size = sum(blobs[name].size for name in orphans)
            return Cleaned(
                state.id, len(expiring), len(going) + len(orphans), freed + size, before - freed, tuple(damage)
            )

        def start(state: Task) -> ev.CleanupStarted | None:
            still = set(retention.expiring(state, request.retention, self._now))  # a pin may have come meanwhile
            # Only a worker, with the agent that it asks, stores blobs.
            unused = [name.rpartition("/")[2] for name in orphans if state.lease is None and state.epoch == epoch]
            event = ev.CleanupStarted(tuple(n for n in expiring if n in still), tuple(packs), tuple(unused))
            return event if event != ev.CleanupStarted() else None

        event = await self._task.append(ACTOR, start)
        started = event.body if event and isinstance(event.body, ev.CleanupStarted) else ev.CleanupStarted()
        await self._do(self._remove_litter)
        if event is None and not state.retired and not damage:
            return Cleaned(state.id, stored_bytes=before)
        return await self._finish(
            started, tree.sample(damage), {name.rpartition("/")[2]: b.size for name, b in blobs.items()}
        )

    async def _retire_damaged(self) -> None:
        """With a tree unreadable nothing can be removed, but later checkpoints must stop relying on the damage."""
        damaged = await self._do(upkeep.damaged_packs, self._repository, self._repository.index)
        packs = tuple(pack for pack in damaged if pack not in self._task.state.retired)[: limits.CLEANUP_OBJECTS]
        await self._task.append(ACTOR, lambda _: ev.CleanupStarted(packs=packs) if packs else None)

    async def _finish(self, started: ev.CleanupStarted, damage: tuple[str, ...], blob_sizes: dict[str, int]) -> Cleaned:
        repository = self._repository
        await self._mark()
        before = repository.stored_bytes
        removable = await self._do(upkeep.evacuate, repository, self._marks.objects)
        unused = set(started.blobs) - await self._referenced_blobs()
        for name in (*map(repository.pack_name, removable), *(f"{repository.prefix}blobs/{blob}" for blob in unused)):
            await self._do(repository.store.delete, name)
        stored = repository.stored_bytes - sum(repository.listed[pack].size for pack in removable)
        freed = before - stored + sum(blob_sizes[blob] for blob in unused)
        gone = tuple(sorted({*removable, *(repository.retired - repository.listed.keys())}))

        def finish(state: Task) -> ev.CleanupFinished:
            dormant = state.lease is None and dispatch.is_dormant(state, self._context.machine.now())
            return ev.CleanupFinished(gone[: 2 * limits.CLEANUP_OBJECTS], freed, stored, damage, dormant)

        await self._task.append(ACTOR, finish)
        return Cleaned(self._task.state.id, len(started.expired), len(removable) + len(unused), freed, stored, damage)

    async def _referenced_blobs(self) -> set[str]:
        """From the stored bytes, so that no kind of event can be overlooked."""
        pages = self._context.log.history(self._task.state.id)
        return {
            match.decode() async for page in pages for stored in page for match in _BLOB_REFERENCE.findall(stored.data)
        }

    def _damaged_blobs(self, referenced: set[str]) -> list[str]:
        damage = []
        for blob_id in sorted(referenced):
            try:
                self._repository.get_blob(blob_id)
            except Damaged:
                damage.append(f"blob {blob_id} is missing or damaged")
        return damage

    def _remove_litter(self) -> None:
        store = self._repository.store
        for part in ("packs", "blobs"):
            for name, listed in store.listing(f"{self._repository.prefix}{part}/").items():
                if name.rpartition("/")[2].startswith(".") and listed.written_at <= self._old:
                    store.delete(name)


def _is_due(stamp: Path, now: float, every: float) -> bool:
    """A stamp outlives the process, which may itself live for only seconds at a time."""
    try:
        return now - float(files.read_or_create(stamp, str(now).encode())) >= every
    except ValueError:
        return True


async def keep_schedule(context: Context, clean: Callable[[Clean], Awaitable[Cleaned]]) -> None:
    settings, stamps = context.settings, context.home.run
    while settings.gc_hours:
        now = context.machine.now()
        try:
            if _is_due(stamps / "cleaned", now, settings.gc_hours * 3600):
                scrub = _is_due(stamps / "scrubbed", now, SCRUB_SECONDS)
                for task in await context.log.patiently(context.log.stream.tasks):
                    await _clean_quietly(clean, Clean(task, settings.retention, scrub=scrub))
                for name in ("cleaned", "scrubbed") if scrub else ("cleaned",):
                    files.write_file(stamps / name, str(now).encode())
        except OSError as error:
            logger.warning("the janitor cannot keep its schedule: %s", error)
        await anyio.sleep(_CHECK_SECONDS)


async def _clean_quietly(clean: Callable[[Clean], Awaitable[Cleaned]], request: Clean) -> None:
    try:
        for line in (await clean(request)).damage:
            logger.warning("%s: %s", request.task, line)
    except DeadreckonError as error:
        logger.warning("%s was not cleaned: %s", request.task, error)
