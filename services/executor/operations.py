"""Attempts and lookups: claim, invoke, commit."""

import asyncio
import copy
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup

from deadreckon.concurrency.backoff import Backoff
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import DeadreckonError, WorkspaceGone
from deadreckon.projections.decide import gate, reconciliation
from deadreckon.projections.decide.attempts import Illustrated, Meaning, Outcome, fingerprint, result
from deadreckon.projections.decide.wants import Claim
from deadreckon.projections.state.operation import Operation
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.values import Blob, Image, Payload, Snapshot, shorten
from deadreckon.services.executor import children, replies
from deadreckon.services.executor.builtin.commands import clear_spool
from deadreckon.services.executor.footprint import leaving_footprint
from deadreckon.services.executor.invocation import Invocation, bound, invoke, invoke_built_in
from deadreckon.services.executor.lease import Fenced, Lease, keep_as_evidence
from deadreckon.services.executor.lookups import Lookups, call_of
from deadreckon.services.executor.program import Offer
from deadreckon.services.executor.toolset import Toolset
from deadreckon.storage.jsonable import jsonable
from deadreckon.storage.repository import Repository
from deadreckon.tools import images
from deadreckon.tools.arguments import canonical_json
from deadreckon.tools.defaults import Default, gained
from deadreckon.tools.definition import InvalidArguments, Signature, Tool

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 30.0
_SLOW_COMMIT_SECONDS = 0.5
_LAST_WORDS_SECONDS = 2.0


class Commit:
    """Records how an attempt ended, with the snapshot after it. What cannot be committed is kept as evidence."""

    def __init__(self, lease: Lease, op: Operation, claim: ev.AttemptStarted, outcome: Outcome) -> None:
        self._lease, self._op, self._claim, self._outcome = lease, op, claim, outcome
        self._content: Payload | None = None
        self._images: tuple[Image, ...] = ()
        self._kept = self._overtaken = False

    async def run(self) -> None:
        op, outcome = self._op, self._outcome
        try:
            try:
                await self._until_stored()
            except (Fenced, WorkspaceGone):
                await self._keep()
                raise
        except anyio.get_cancelled_exc_class():
            # A program that learns that it has lost the lease ends its run at once.
            is_open = op.state == "attempted" or (op.state == "unknown" and not self._lease.held)
            if is_open and self._claim.contract.effect != "none":  # a folder in place waits to hear that it is over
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


@dataclass(frozen=True)
class _Prepared:
    signature: Signature
    arguments: dict[str, Any]
    meaning: Meaning
    size: int = 0
    """How many items its batch has."""


def _batch_size(batch: str | None, arguments: dict[str, Any]) -> int:
    size = len(items) if batch and isinstance(items := arguments.get(batch), list | tuple) else 0
    if size > limits.BATCH_ITEMS:
        raise InvalidArguments(f"{batch} has {size} items, and the limit is {limits.BATCH_ITEMS}. Send fewer at once.")
    return size


def _copied(arguments: dict[str, Any]) -> dict[str, Any]:
    """A lookup may change what it is given. A default such as a connection cannot be copied, and is shared."""

    def copied(value: Any) -> Any:
        with suppress(Exception):
            return copy.deepcopy(value)
        return value

    return {name: copied(each) for name, each in arguments.items()}


def _narrowed(arguments: dict[str, Any], claim: ev.AttemptStarted) -> dict[str, Any]:
    if not claim.items or (batch := claim.contract.batch) is None:
        return arguments
    return arguments | {batch: type(arguments[batch])(arguments[batch][item - 1] for item in claim.items)}


class Operations:
    def __init__(self, lease: Lease, toolset: Toolset, stragglers: TaskGroup) -> None:
        self._lease, self._toolset, self._stragglers = lease, toolset, stragglers
        self._context = lease.context

    @property
    def lookups(self) -> Lookups:
        lease = self._lease
        terms = self._offer, lease.unpack, lease.pack, lease.folder, self._toolset.find_receipts
        return Lookups(self._context, lease.state, self._stragglers, *terms)

    def offer_for(self, op: Operation) -> Offer | None:
        if self._lease.program is not None and (offer := self._lease.program.offer_for(op)) is not None:
            return offer
        return Offer(tool) if (tool := self._toolset.tools.get(op.tool)) else None

    def _offer(self, op: Operation) -> Offer:
        if (offer := self.offer_for(op)) is None:
            raise InvalidArguments(f"there is no tool named {op.tool!r}. There are: {', '.join(self._toolset.tools)}.")
        return offer

    async def _prepare(self, op: Operation) -> _Prepared:
        """From the stored arguments and the first attempt's defaults, so that every attempt sends the same."""
        state, tool = self._lease.state, self._offer(op).tool
        if op.revokes:
            if tool.revoke_signature is None:
                raise InvalidArguments(f"{op.tool} no longer has a revoke")
            return _Prepared(tool.revoke_signature, {}, Meaning(fingerprint("revoke", op.key.encode())))
        stated = given = await self._lease.unpack(op.args)
        defaults, first = state.ledger.operations[op.undoes or op.id].defaults, []
        try:
            if defaults is not None:
                given, lost = tool.restated(stated, first := await self._lease.unpack(defaults))
                if lost and op.undoes is None:
                    raise InvalidArguments(f"its first attempt had {lost[0]}, which the tool no longer takes")
            # A copy, since a tool may change what it is given, and the next attempt must not see that.
            arguments, canonical = tool.validate(copy.deepcopy(given))
            if self._is_resend(op) and (added := gained(first, self._defaults(tool, stated, arguments))):
                raise InvalidArguments(f"the tool now adds {added[0]}, which its first attempt did not have")
        except InvalidArguments as error:
            raise InvalidArguments(f"the arguments do not fit {op.tool}: {error}") from error
        if op.undoes is None and not op.attempts:
            self._toolset.refuse_masks(tool, canonical, self._context.log.mask)
        if op.undoes is None:
            if tool.contract.accounted:  # it is the same command with a longer timeout, or as a job
                return _Prepared(tool.signature, arguments, Meaning(fingerprint("", arguments["command"].encode())))
            meaning = Meaning(fingerprint(op.tool, canonical))
            if not op.attempts and tool.contract.effect == "external" and op.tool not in self._toolset.built_in:
                meaning = await self._first_meaning(tool, meaning.fingerprint, stated, arguments)
            size = _batch_size(tool.contract.batch, arguments)
            if op.done and size != op.size:
                raise InvalidArguments(f"some of its items happened, and {op.tool} no longer takes them as a batch")
            return _Prepared(tool.signature, arguments, meaning, size)
        if tool.undo_signature is None:
            raise InvalidArguments(f"{op.tool} no longer has an undo")
        undone = state.ledger.operations[op.undoes]
        if undone.by_word_alone and "receipt" in tool.undo_signature.parameters:
            raise InvalidArguments(f"the undo needs a receipt, and {undone.id} was resolved without --receipt")
        if undone.was_sent_in_parts and "receipt" in (tool.undo_signature.parameters or ["receipt"]):
            raise InvalidArguments(
                f"{undone.id} was sent in parts, and its receipt covers only the last. Undo it by hand"
            )
        receipt = await self._lease.unpack(undone.receipt or Payload())
        return _Prepared(
            tool.undo_signature, arguments | {"receipt": receipt}, Meaning(fingerprint("undo", op.key.encode()))
        )

    def _is_resend(self, op: Operation) -> bool:
        """By its contract. An attempt with no clock may be of release 0.1.0, which recorded no defaults."""
        is_recorded = op.attempts and op.attempts[0].clock is not None and op.tool not in self._toolset.built_in
        return bool(is_recorded) and op.external and op.state == "unknown" and not (op.retry_allowed or op.undoes)

    def _defaults(self, tool: Tool[..., Any], stated: Any, received: dict[str, Any]) -> list[Default]:
        return [each for each in tool.defaults(stated, received) if not self._context.log.mask.finds_in(each)]

    async def _first_meaning(self, tool: Tool[..., Any], main: str, stated: Any, received: dict[str, Any]) -> Meaning:
        forms = canonical_json(stated), tool.in_effect(received)
        aliases = dict.fromkeys(each for form in forms if (each := fingerprint(tool.name, form)) != main)
        defaults = [list(each) for each in self._defaults(tool, stated, received)]
        return Meaning(main, tuple(aliases), await self._lease.pack(defaults) if defaults else None)

    async def attempt(self, op: Operation, on_claim: Callable[[], None] | None = None) -> None:
        lease, machine = self._lease, self._context.machine
        try:
            (tool, caller), prepared = self._offer(op), await self._prepare(op)
        except InvalidArguments as error:
            reason = shorten(str(error))
            await lease.decide(lambda _: gate.refusal(op, reason) if op.state in ("intended", "unknown") else None)
            return

        def claiming(earlier: ev.EarlierListing | None) -> ev.Body | None:
            return lease.advance(
                Claim(op, prepared.meaning, lease.epoch, machine.clock(), earlier, prepared.size)
            ).append

        body = claiming(None) if tool.listing is not None and op.state == "intended" else None
        is_cleared = isinstance(body, ev.AttemptStarted) and body.contract.lookup
        earlier = await self.lookups.look_before(op, _copied(prepared.arguments)) if is_cleared else None
        event = await lease.decide(lambda _: claiming(earlier))
        if event is None or not isinstance(claim := event.body, ev.AttemptStarted):
            return
        # CLAIM-FIRST: the attempt is durably in the log.
        if not lease.held:
            await keep_as_evidence(lease, op, claim.attempt, Outcome("refusal", "its worker lost the lease first"))
            raise Fenced
        if on_claim is not None and claim.attempt > 1:  # resends are due one by one
            on_claim()
        if claim.contract.starts_child:
            await Commit(lease, op, claim, await children.begin(lease, op, tool, prepared.arguments)).run()
            return
        call = call_of(lease.state, op, claim.attempt, lease.folder)
        invocation = bound(prepared.signature, call, _narrowed(prepared.arguments, claim), caller)
        with ExitStack() as stack:
            if claim.contract.effect == "workspace":
                journal = stack.enter_context(
                    leaving_footprint(lease, op.id, complete=op.tool in self._toolset.file_tools)
                )
                invocation = invocation._replace(function=journal.following(invocation.function))
            outcome = await self._invoke(op, claim, invocation)
        await Commit(lease, op, claim, outcome).run()
        if claim.contract.effect == "workspace" or claim.contract.repeatable:
            clear_spool(lease.spool / op.id)

    async def _invoke(self, op: Operation, claim: ev.AttemptStarted, invocation: Invocation) -> Outcome:
        if op.tool in self._toolset.built_in and invocation.is_async:
            return await invoke_built_in(invocation.function)
        machine, timeout = self._context.machine, claim.contract.timeout
        if claim.contract.effect != "workspace":
            read = partial(replies.interpreted, reconciliation.contract_today(self._lease.state, op))

            async def on_late(late: Outcome) -> None:
                await keep_as_evidence(self._lease, op, claim.attempt, read(late))

            began, outcome = machine.now(), read(await invoke(machine, invocation, timeout, self._stragglers, on_late))
            # A tool that gave up waiting for a child or a process pool has raised, and that may still send.
            bears_on_lookup = outcome.kind == "error" and outcome.over and claim.contract.settle_within is not None
            return replace(outcome, over=False) if bears_on_lookup and machine.has_children_since(began) else outcome
        # While its thread runs it may write, so nothing else may begin.
        late = asyncio.Queue[Outcome]()

        async def on_over(ended: Outcome) -> None:
            await keep_as_evidence(self._lease, op, claim.attempt, ended)  # a later lease may be waiting for this
            await late.put(ended)

        outcome = await invoke(machine, invocation, timeout, self._stragglers, on_over)
        if not outcome.over:
            await self._lease.stall("tools", TimeoutError(f"{op.id} ({op.tool}) is past its timeout, and still runs"))
        return outcome if outcome.over else await late.get()

    async def look_up(self, op: Operation) -> None:
        finished = await self.lookups.look_up(op)
        await self._lease.decide(lambda _: finished())
