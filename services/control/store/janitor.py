"""The janitor: the only code that removes anything from the store.

It is safe beside writers because it says in the log what is to go before it looks at what is needed. A snapshot that
was begun before that event cannot be committed after it, and one begun after it relies on nothing that it names.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import anyio

from deadreckon.errors import Damaged, DeadreckonError, Refused
from deadreckon.log.catalog import to_clean
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import advance, retention
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.work import Clean, Cleaned
from deadreckon.services.control.store import sharing
from deadreckon.snapshots import tree, upkeep
from deadreckon.storage import files, locations, payloads
from deadreckon.storage.repository import Repository, is_shared
from deadreckon.storage.store import Store

logger = logging.getLogger(__name__)
T = TypeVar("T")

ACTOR = "janitor"
SCRUB_SECONDS = 30 * 86_400
_CHECK_SECONDS = 60.0
_LITTER_SECONDS = 3600


class _Plan(NamedTuple):
    expiring: tuple[int, ...]
    packs: tuple[str, ...]
    blobs: dict[str, int]
    """Orphans, with their sizes."""
    epoch: int
    damage: tuple[str, ...]


class Cleanup:
    """One pass over one task. It may be killed at any point; the next pass takes up what it left."""

    def __init__(self, context: Context, task: TaskLog, repository: Repository, request: Clean) -> None:
        self._context, self._task, self._repository, self._request = context, task, repository, request
        self._now = context.machine.now()
        self._old = self._now - request.retention.grace_seconds
        self._marks = upkeep.Reachable(repository)

    async def _do(self, function: Callable[..., T], *arguments: object) -> T:
        return await self._context.machine.in_thread(partial(function, *arguments))

    async def _mark(self, without: tuple[int, ...] = ()) -> None:
        # The state first, then the listing: a pack that is listed and not retired is then sure to stay.
        await self._task.refresh()
        retired, kept = set(self._task.state.files.retired), retention.kept_ids(self._task.state, without)
        await self._do(partial(self._repository.refresh_index, retired, thorough=True))
        await self._do(self._marks.add, kept)

    async def run(self) -> Cleaned:
        state = self._task.state
        if not state.readable:
            raise Refused(f"the log of {state.id} cannot be read, so nobody knows what it needs. See: deadreckon show")
        if state.chain.hold is not None:  # what looks like an orphan may be the only record of its lost work
            return Cleaned(state.id, suspended=True)
        if sharing.is_also_the_originals(self._context, state.id):
            raise Refused(sharing.explanation(self._context, state.id))
        plan = await self._plan()
        if self._request.dry_run:
            return self._estimate(plan)
        event = await self._task.append(ACTOR, partial(self._announcement, plan))
        await self._do(remove_litter, self._repository.store, state.id, self._now)
        if event is None and not state.files.retired and not plan.damage:
            return Cleaned(state.id, stored_bytes=self._repository.stored_bytes)
        started = event.body if event and isinstance(event.body, ev.CleanupStarted) else ev.CleanupStarted()
        return await self._finish(started, plan)

    async def _plan(self) -> _Plan:
        state, repository, request = self._task.state, self._repository, self._request
        expiring = retention.expiring(state, request.retention, self._now)
        try:
            await self._mark(without=expiring)
        except Damaged:
            if request.scrub and not request.dry_run:
                await self._retire_damaged()
            raise
        live = self._marks.objects
        damaged = await self._do(upkeep.damaged_packs, repository, live) if request.scrub else []
        missing = len(live - repository.index.keys())
        # A pack that our key does not open may be another deployment's. It matters only if we lack something.
        damage = [f"pack {pack} is damaged" for pack in (*(repository.unreadable if missing else ()), *damaged)]
        if missing:
            damage.append(f"{missing} objects that snapshots need are missing")
        # A damaged pack is retired too, so that the next checkpoint stores its contents anew.
        packs = dict.fromkeys([*damaged, *upkeep.wasteful_packs(repository, live, self._old)])
        fresh = [pack for pack in packs if pack not in state.files.retired][: limits.CLEANUP_OBJECTS]
        epoch, referenced = state.leases.epoch, await referenced_blobs(self._context, state.id)
        if request.scrub:
            lost = await self._do(lambda: [blob for blob in sorted(referenced) if not repository.opens_blob(blob)])
            damage += [f"blob {blob} is missing or damaged" for blob in lost]
        # Control stores a child's answer here before the event that names it.
        at_rest = state.leases.current is None and state.life.is_over and not state.family.unfinished
        orphans = await self._do(self._orphans, referenced) if at_rest else {}
        return _Plan(expiring, tuple(fresh), orphans, epoch, tree.sample(damage))

    def _estimate(self, plan: _Plan) -> Cleaned:
        repository = self._repository
        going = (self._task.state.files.retired | set(plan.packs)) & repository.listed.keys()
        going = {pack for pack in going if not is_shared(pack)}
        places = (repository.index[object_id] for object_id in self._marks.objects & repository.index.keys())
        moved = sum(place.length for place in places if place.pack in going)
        freed = sum(repository.listed[pack].size for pack in going) - moved
        counts = len(plan.expiring), len(going) + len(plan.blobs)
        sizes = freed + sum(plan.blobs.values()), repository.stored_bytes - freed
        return Cleaned(self._task.state.id, *counts, *sizes, plan.damage)

    def _announcement(self, plan: _Plan, state: Task) -> ev.CleanupStarted | None:
        still = set(retention.expiring(state, self._request.retention, self._now))  # a pin may have come meanwhile
        # Only a worker, with the agent that it asks, stores blobs.
        blobs = tuple(plan.blobs) if state.leases.current is None and state.leases.epoch == plan.epoch else ()
        event = ev.CleanupStarted(tuple(n for n in plan.expiring if n in still), plan.packs, blobs)
        return event if event != ev.CleanupStarted() else None

    async def _retire_damaged(self) -> None:
        """With a tree unreadable nothing can be removed, but later checkpoints must stop relying on the damage."""
        damaged = await self._do(upkeep.damaged_packs, self._repository, self._repository.index)
        packs = tuple(pack for pack in damaged if pack not in self._task.state.files.retired)[: limits.CLEANUP_OBJECTS]
        await self._task.append(ACTOR, lambda _: ev.CleanupStarted(packs=packs) if packs else None)

    async def _finish(self, started: ev.CleanupStarted, plan: _Plan) -> Cleaned:
        repository, damage = self._repository, plan.damage
        await self._mark()
        before = repository.stored_bytes
        removable = await self._do(upkeep.evacuate, repository, self._marks.objects)
        unused = set(started.blobs) - await referenced_blobs(self._context, self._task.state.id)
        for name in (*map(repository.pack_name, removable), *(f"{repository.prefix}blobs/{blob}" for blob in unused)):
            await self._do(repository.store.delete, name)
        stored = repository.stored_bytes - sum(repository.listed[pack].size for pack in removable)
        freed = before - stored + sum(plan.blobs[blob] for blob in unused)
        gone = tuple(sorted({*removable, *(repository.retired - repository.listed.keys())}))

        def finish(state: Task) -> ev.CleanupFinished:
            dormant = state.leases.current is None and advance.is_dormant(state, self._context.machine.now())
            return ev.CleanupFinished(gone[: 2 * limits.CLEANUP_OBJECTS], freed, stored, damage, dormant)

        await self._task.append(ACTOR, finish)
        return Cleaned(self._task.state.id, len(started.expired), len(removable) + len(unused), freed, stored, damage)

    def _orphans(self, referenced: set[str]) -> dict[str, int]:
        """One that our key does not open is not ours to remove."""
        listing = self._repository.store.listing(f"{self._repository.prefix}blobs/")
        old = {name.rpartition("/")[2]: each.size for name, each in listing.items() if each.written_at <= self._old}
        unused = sorted(old.keys() - referenced)[: limits.CLEANUP_OBJECTS]
        return {blob: old[blob] for blob in unused if self._repository.opens_blob(blob)}


async def referenced_blobs(context: Context, task: str) -> set[str]:
    pages = context.log.history(task)
    return {blob async for page in pages for stored in page for blob in payloads.blobs_named_in(stored.data)}


def remove_litter(store: Store, task: str, now: float) -> None:
    """Half-written files. Nothing shows whose they are, so no setting makes us take one that may still be in use."""
    for part in locations.PARTS:
        for name, listed in store.listing(f"{locations.task_prefix(task)}{part}/").items():
            if name.rpartition("/")[2].startswith(files.TEMPORARY) and listed.written_at <= now - _LITTER_SECONDS:
                store.delete(name)


def _is_due(stamp: Path, now: float, every: float) -> bool:
    """A stamp outlives the process, which may itself live for only seconds at a time."""
    try:
        return now - float(files.read_or_create(stamp, str(now).encode())) >= every
    except ValueError:
        return True


async def keep_schedule(
    context: Context, clean: Callable[[Clean], Awaitable[Cleaned]], prune: Callable[[], Awaitable[None]]
) -> None:
    settings, stamps = context.settings, context.home.run
    while settings.gc_hours:
        now = context.machine.now()
        try:
            if _is_due(stamps / "cleaned", now, settings.gc_hours * 3600):
                scrub = _is_due(stamps / "scrubbed", now, SCRUB_SECONDS)
                # A round of many tasks takes longer than a background process may live.
                reached = stamps / "cleaning"
                done = reached.read_text(errors="replace") if reached.exists() else ""
                await prune()
                for task in await to_clean(context.log):
                    if task > done:
                        await _clean_quietly(clean, Clean(task, settings.retention, scrub=scrub))
                        files.write_file(reached, task.encode(), durable=False)
                reached.unlink(missing_ok=True)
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
