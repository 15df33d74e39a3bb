"""Builds a task's report: which files returned, what stands outside, and what needs a person."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from deadreckon.client import files
from deadreckon.client.control import ControlClient
from deadreckon.errors import Damaged, DeadreckonError, NotFound
from deadreckon.projections.views.path_fates import PathFate
from deadreckon.projections.views.provenance import Provenance, Return
from deadreckon.projections.views.report import assembly, trees
from deadreckon.projections.views.report.assembly import Report
from deadreckon.projections.views.report.files import Compared, Path
from deadreckon.runtime import descendants
from deadreckon.schemas import limits
from deadreckon.schemas.values import Payload
from deadreckon.snapshots import tree
from deadreckon.storage.jsonable import as_text
from deadreckon.storage.repository import Repository

_OUTCOMES: dict[str, PathFate] = {"added": "returned", "changed": "reverted", "removed": "removed"}


async def follow(client: ControlClient, task_id: str) -> Provenance:
    await client.task(task_id)  # refuses an unknown id, and has a dead worker noticed
    provenance = Provenance(task_id)
    async for page in client.context.log.history(task_id):
        for stored in page:
            provenance.add(stored.seq, stored.data)
    return provenance


def _compare(before: str | None, after: str, repository: Repository) -> Compared:
    differences = [each for each in files.differences(repository, before, after) if each.path]
    paths = []
    for each in differences[: limits.REPORTED_PATHS]:
        is_folder = (entry := each.new or each.old) is not None and entry.kind == "folder"
        paths.append(Path(as_text(each.path) + ("/" if is_folder else ""), _OUTCOMES[each.kind]))
    return Compared(paths, len(differences) - len(paths))


def _comparison(provenance: Provenance, returned: Return) -> Callable[[Repository], Compared] | None:
    """None where the store has no two sides to compare."""
    before = provenance.task.files.snapshots[returned.saved].snapshot.id if returned.saved else None
    if returned.body.snapshot.git_only or (before is None and not returned.found_vacant):
        return None
    return partial(_compare, before, returned.body.snapshot.id)


async def follow_tree(client: ControlClient, task_id: str) -> dict[str, Provenance]:
    """It and the tasks below it, each before its own children."""
    followed = {task_id: (provenance := await follow(client, task_id))}
    for below in await descendants.of(client.context.log, provenance.task):
        followed[below] = await follow(client, below)
    return followed


async def search_large_values(client: ControlClient, provenance: Provenance) -> list[str]:
    budget, missed, cause = limits.REPORT_SEARCH_BYTES, [], f"a report reads {limits.REPORT_SEARCH_BYTES} bytes at most"
    for sighting, blob in provenance.unread:
        if blob.size > budget:
            missed.append(sighting.op)
            continue
        budget -= blob.size
        try:
            whole = await client.context.unpack_bytes(provenance.task.id, Payload(blob=blob), "read")
            provenance.search(sighting, as_text(whole))
        except DeadreckonError as error:
            missed.append(sighting.op)
            budget, cause = budget if isinstance(error, Damaged) else 0, str(error)
    ops = ", ".join(tree.sample(list(dict.fromkeys(missed))))
    return [f"Only excerpts of the large values of {ops} were searched for secrets: {cause}"] if missed else []


async def report(client: ControlClient, task_id: str) -> Report:
    """Of the task and all below it. The log alone gives a report; a caveat says where the store could not add to it."""
    followed = await follow_tree(client, task_id)
    return trees.joined([await _of_one(client, each) for each in followed.values()], followed)


async def _of_one(client: ControlClient, provenance: Provenance) -> Report:
    task_id = provenance.task.id
    compared, caveats = {}, await search_large_values(client, provenance)
    for returned in provenance.returns:
        n = returned.event.envelope.n
        if (comparison := _comparison(provenance, returned)) is not None:
            try:
                compared[n] = await client.context.with_repository(task_id, "read", comparison)
            except DeadreckonError as error:
                caveats.append(f"For event {n} only the paths that the log names are listed: {error}")
    owners = {}
    for owner in sorted({op.owner for op in provenance.task.ledger.operations.values() if op.owner}):
        with suppress(NotFound):
            owners[owner] = await follow(client, owner)
    return assembly.build(provenance, client.context.machine.now(), compared, owners, caveats)
