"""Records how an attempt ended, with the snapshot after it. What cannot be committed is kept as evidence."""

import logging
from functools import partial

import anyio

from deadreckon.concurrency.backoff import Backoff
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import DeadreckonError, WorkspaceGone
from deadreckon.projections.decide.attempts import Illustrated, Outcome, result
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Blob, Image, Payload, Snapshot, shorten
from deadreckon.services.executor.lease import ACTOR, Fenced, Lease
from deadreckon.storage.jsonable import jsonable
from deadreckon.storage.repository import Repository
from deadreckon.tools import images

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 30.0
_SLOW_COMMIT_SECONDS = 0.5
_LAST_WORDS_SECONDS = 2.0


async def keep_as_evidence(lease: Lease, op: Operation, attempt: int, outcome: Outcome) -> None:
    """Needs neither the lease nor the store."""
    if not outcome.over:
        return
    evidence = ev.EvidenceRecorded(op.id, attempt, outcome.kind, lease.context.excerpt(outcome.value))

    def is_known(state: Task) -> bool:
        """After a loss the id may be another operation's, and the number that of another attempt."""
        same = state.ledger.operations.get(op.id)
        attempts = same.attempts[attempt - 1 : attempt] if same and same.key == op.key else []
        return any(each.epoch == lease.epoch for each in attempts)

    async with lease.context.log.open(lease.state.id, fresh=False) as task:
        while not await task.append(ACTOR, lambda s: evidence if s.readable and is_known(s) else None):
            await task.until(lambda state: state.readable or state.life.erasure is not None)
            if task.state.life.erasure is not None or not is_known(task.state):
                return


class Commit:
    def __init__(self, lease: Lease, op: Operation, claim: ev.AttemptStarted, outcome: Outcome) -> None:
        self._lease, self._op, self._claim, self._outcome = lease, op, claim, outcome
        self._content: Payload | None = None
        self._images: tuple[Image, ...] = ()
        self._kept = self._overtaken = False

    async def run(self) -> None:
        op, outcome = self._op, self._outcome
        try:
            await self._until_stored()
        except (Fenced, WorkspaceGone):
            await self._keep()
            raise
        except anyio.get_cancelled_exc_class():
            if op.external and op.state == "attempted":
                with anyio.move_on_after(_LAST_WORDS_SECONDS, shield=True):
                    await self._keep()
                if not self._kept:
                    said = self._lease.context.excerpt(outcome.value, 2000).text
                    logger.warning(
                        "%s (%s) ended with this %s, which the log did not take: %r", op.id, op.tool, outcome.kind, said
                    )
            raise

    async def _until_stored(self) -> None:
        lease, backoff = self._lease, Backoff(0.25, _LONGEST_PAUSE_SECONDS)
        while True:
            try:
                await lease.commit(self._take, self._record)
                return await self._keep() if self._overtaken else None
            except WorkspaceGone:
                raise
            except DeadreckonError as error:
                await self._keep()  # a receipt is never lost for want of a snapshot
                if (stall := lease.state.leases.stall) is None or stall.phase != "store":
                    await lease.append(ev.CheckpointFailed(error.code, shorten(str(error))))
                await backoff.sleep()

    async def _keep(self, after: float = 0.0) -> None:
        if after:
            await anyio.sleep(after)
        if not self._kept:
            await keep_as_evidence(self._lease, self._op, self._claim.attempt, self._outcome)
            self._kept = True

    def _record(self, taken: Snapshot | None) -> ev.Body | None:
        op, outcome = self._op, self._outcome
        # While a program's lease had lapsed, the operation became unknown, and may have been resolved.
        self._overtaken = op.state != "attempted" and not (op.state == "unknown" and outcome.kind == "receipt")
        return None if self._overtaken else result(self._lease.state, op, outcome, self._content, taken, self._images)

    async def _take(self) -> Snapshot | None:
        lease, outcome, contract = self._lease, self._outcome, self._claim.contract
        if self._content is None and outcome.illustrated is not None and lease.has_access:
            if self._op.external:
                await self._keep()  # a decoder may be slow, or end the process
            await self._store_images(outcome.illustrated)
        if lease.folder is None:
            self._content = self._content or lease.context.inline(outcome.value)
            if self._content is not None:
                return None  # the store has no part in it
        async with background_tasks() as group:
            if self._op.external and not contract.repeatable:
                group.start_soon(self._keep, _SLOW_COMMIT_SECONDS)
            self._content = self._content or await lease.pack(outcome.value)
            return await lease.checkpoint() if contract.effect != "none" else None

    async def _store_images(self, illustrated: Illustrated) -> None:
        """They skip the secret mask, which could only break them."""
        lease = self._lease
        prepared = await lease.context.machine.in_thread(partial(images.prepare, illustrated.images))
        shown = [(each.media_type, each.data) for each in prepared if each.data is not None]

        def put(repository: Repository) -> tuple[Image, ...]:
            return tuple(Image(kind, Blob(repository.put_blob(data), len(data), "bytes")) for kind, data in shown)

        self._images = await lease.with_repository(put) if shown else ()
        self._content = await lease.pack(jsonable(illustrated.receipt([each.caption for each in prepared])))
