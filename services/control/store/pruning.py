"""Removes old trees of tasks, as an erasure does. A file names those that are under way, for whoever comes next."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

from deadreckon.bus.ports import Stream
from deadreckon.concurrency.groups import task_group
from deadreckon.config.settings import pruning_rule
from deadreckon.errors import DeadreckonError, StoreError, Unavailable
from deadreckon.host import traces
from deadreckon.host.background import server_label
from deadreckon.log import catalog
from deadreckon.projections.decide import retention
from deadreckon.projections.state.task import Task
from deadreckon.runtime import bundles, descendants, pruning
from deadreckon.runtime.context import Context
from deadreckon.schemas import subjects
from deadreckon.schemas.work import Attest, Attested, Prune, PrunedTree, Review
from deadreckon.services.control import audit_signing
from deadreckon.services.control.store import erasure, janitor
from deadreckon.services.control.store.access import StoreAccess
from deadreckon.storage import files, locations
from deadreckon.storage.store import bytes_under

logger = logging.getLogger(__name__)

_AT_ONCE = 8


class Pruner:
    def __init__(
        self, context: Context, stream: Stream, access: StoreAccess, as_only_janitor: erasure.AsOnlyJanitor
    ) -> None:
        self._context, self._stream, self._access, self._as_only_janitor = context, stream, access, as_only_janitor
        self._under_way = context.home.keys / f"pruning{server_label(context.settings)}"

    async def prune(self, actor: str, request: Prune) -> list[PrunedTree]:
        machine = self._context.machine
        async with self._as_only_janitor():
            if not request.dry_run:
                await self._finish()
            trees, now = {root: await self._tree(root) for root in request.tasks}, machine.now()
            kept = {root: retention.why_tree_stays(tree, request.before, now) for root, tree in trees.items()}
            going = {root: tree for root, tree in trees.items() if kept[root] is None}
            measured = await machine.in_thread(partial(self._measure, going))
            if going and not request.dry_run:
                names = "\n".join(task.id for tree in going.values() for task in tree)
                await machine.in_thread(partial(files.write_file, self._under_way, names.encode()))
                kept |= {root: await self._set_tombstones(tree, actor, request.before) for root, tree in going.items()}
                await self._finish()
            return [measured[root] if why is None else PrunedTree(root, kept=why) for root, why in kept.items()]

    async def _tree(self, root: str) -> list[Task]:
        async with self._context.log.open(root) as task:
            return [task.state, *(await descendants.of(self._context.log, task.state)).values()]

    def _measure(self, trees: Mapping[str, Sequence[Task]]) -> dict[str, PrunedTree]:
        left = {root: [task for task in tree if task.life.erasure is None] for root, tree in trees.items()}
        ids = {task.id for tasks in left.values() for task in tasks}
        stored = self._access.bases.bytes_held_only_by(ids)
        for task, part in product(ids, locations.PARTS):
            stored[task] += bytes_under(self._access.store, f"{locations.task_prefix(task)}{part}/")
        return {
            root: PrunedTree(root, len(tasks), sum(t.chain.messages for t in tasks), sum(stored[t.id] for t in tasks))
            for root, tasks in left.items()
        }

    async def _set_tombstones(self, tree: Sequence[Task], actor: str, before: float) -> str | None:
        """Why it stays after all. The root goes first, so that it is never continued without its children."""
        log, now = self._context.log, self._context.machine.now
        for task_id in [each.id for each in tree]:
            async with log.open(task_id) as task:
                await task.append(actor, lambda state: retention.pruning(state, before, now()))
                if task.state.life.erasure is None and task_id == tree[0].id:
                    return retention.why_stays(task.state, before, now())
        return None

    async def _finish(self) -> None:
        context, errors = self._context, list[StoreError]()
        if not self._under_way.exists():
            return
        await context.machine.in_thread(lambda: self._access.store)
        gone: set[str] = set()

        async def clear(task_ids: Iterator[str]) -> None:
            for task_id in task_ids:
                async with context.log.open(task_id, must_exist=False, fresh=False) as task:
                    if task.state.life.erasure is not None:
                        gone.add(task_id)
                        try:
                            await erasure.clear(context, task.state, self._stream, self._access)
                        except StoreError as error:
                            errors.append(error)

        named = iter(self._under_way.read_text().split())
        async with task_group() as group:
            for _ in range(_AT_ONCE):
                group.start_soon(clear, named)
        await context.machine.in_thread(partial(traces.erase, context.home, gone))
        if errors:
            raise StoreError(f"some pruned tasks still have objects in the store, so prune again: {errors[0]}")
        await context.machine.in_thread(partial(erasure.release_bases, context, self._access, gone))
        self._under_way.unlink()

    async def follow_rule(self) -> None:
        """The janitor's own round. With no rule, it only finishes what a `prune` has left."""
        context = self._context
        try:
            async with self._as_only_janitor():
                await self._finish()
            days, folder = pruning_rule(context.settings)
            if days is None:
                return
            entries = (await catalog.current(context.log, catalog.path_for(context.settings))).values()
            for live in (each for each in entries if each.live):  # a fork learns what its parent has settled
                with suppress(Unavailable):
                    await context.calls.call("reconciler", subjects.SHARED, Review(live.id), type(None))
            export = None if folder is None else pruning.Export(Path(folder), self._export)
            request = Prune((), context.machine.now() - days * 86_400)
            async for each in pruning.prune(entries, request, partial(self.prune, janitor.ACTOR), export):
                if each.kept is not None:
                    logger.info("%s is old enough to be pruned, and stays. See why: deadreckon prune", each.id)
        except (DeadreckonError, OSError) as error:
            logger.warning("old tasks were not pruned: %s", error)

    async def _export(self, task_id: str, path: Path) -> None:
        context, repository = self._context, self._access.repository

        async def attest(request: Attest) -> Attested:
            return await audit_signing.attest(context, request, janitor.ACTOR, repository)

        async def value(task: str, blob: str) -> bytes:
            return await context.machine.in_thread(lambda: repository(task).get_blob(blob))

        await bundles.export(context, bundles.Signer(attest, value), task_id, path)
