"""Asks an operation's lookup, and makes an event of the answer. This needs no lease."""

import copy
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from anyio.abc import TaskGroup
from msgspec.structs import replace

from deadreckon.errors import Damaged, DeadreckonError, Denied
from deadreckon.projections.decide import listings, matching, receipts, reconciliation, replays, request_terms
from deadreckon.projections.decide.attempts import Outcome
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.gateway import KEPT_REPLY_BYTES, Write
from deadreckon.schemas.values import Payload, as_time, shorten
from deadreckon.services.executor import host_lookup, replies, request_store
from deadreckon.services.executor.invocation import Invocation, bound, invoke
from deadreckon.services.executor.program import Offer
from deadreckon.services.executor.request_store import Kept
from deadreckon.tools.definition import Call, InvalidArguments, Tool

# A read that hangs must not keep a write waiting for long.
_LOOK_BEFORE_SECONDS = 30.0
_CHANGED = "its lookup has changed since it was sent"
_NOT_KEPT = "the arguments that its lookup needs were not kept. Its body may be too large, or neither JSON nor a form"


def call_of(task: Task, op: Operation, attempt: int, folder: Path | None) -> Call:
    undoes_key = task.ledger.operations[op.undoes].key if op.undoes else None
    return Call(op.key, attempt, folder, op.owner or task.id, op.id, op.intended_at, undoes_key)


class _CannotTell(Exception):
    """No listing could settle the operation."""


@dataclass(frozen=True)
class _Question:
    invocation: Invocation
    timeout: float
    search: matching.Search | None = None
    """If the answer is a listing, in which the receipts are yet to be found."""


@dataclass(frozen=True)
class Lookups:
    context: Context
    task: Task
    stragglers: TaskGroup
    offer_for: Callable[[Operation], Offer]
    unpack: Callable[[Payload], Awaitable[Any]]
    pack: Callable[[object], Awaitable[Payload]]
    folder: Path | None
    find_receipts: host_lookup.Find

    async def _arguments(self, tool: Tool[..., Any], op: Operation) -> dict[str, Any]:
        stated = await self.unpack(op.args)
        try:
            given = stated if op.defaults is None else tool.restated(stated, await self.unpack(op.defaults))[0]
            return tool.as_received(copy.deepcopy(given))
        except InvalidArguments as error:
            raise InvalidArguments(f"the arguments do not fit {op.tool}: {error}") from error

    def _of_request(self, op: Operation, write: Write, kept: Kept | None) -> _Question:
        terms = request_terms.of(self.task.authority.policy, write)
        if (lookup := terms.lookup) is None:
            raise InvalidArguments("its host no longer has a lookup")
        if kept is None and request_terms.needs_groundwork(lookup):
            raise _CannotTell(_NOT_KEPT)
        sources, search = {"key": op.key, "arguments": kept and kept.arguments}, None
        if kept is not None and lookup.match is not None:
            search = matching.search(request_terms.listing(lookup), sources, terms.contract.batch, kept.secret.encode())
        invocation = Invocation(partial(self.find_receipts, lookup, sources, terms.error_if))
        return _Question(invocation, 2 * host_lookup.SECONDS, search)

    async def _of_sent_request(self, op: Operation, write: Write) -> _Question:
        try:
            kept = Kept.decoded(await self.unpack(op.kept)) if op.kept else None
        except Damaged:
            raise _CannotTell("the store has lost the arguments that its lookup needs") from None
        question, earlier = self._of_request(op, write, kept), op.earlier
        if earlier is None:
            return question
        if (search := question.search) is None or search.by_key:
            raise _CannotTell(_CHANGED)
        asked = search.scope, tuple(each.likeness for each in search.sought)
        if earlier.seen is not None and asked != (earlier.scope, earlier.likenesses):
            raise _CannotTell(_CHANGED)
        return question

    async def _question(self, op: Operation, arguments: dict[str, Any] | None = None) -> _Question:
        if op.write is not None:
            return await self._of_sent_request(op, op.write)
        tool, caller = self.offer_for(op)
        if tool.lookup_signature is None:
            raise InvalidArguments(f"{op.tool} no longer has a lookup")
        arguments = await self._arguments(tool, op) if arguments is None else arguments
        call, search = call_of(self.task, op, len(op.attempts), self.folder), tool.search(op.key, arguments)
        return _Question(bound(tool.lookup_signature, call, arguments, caller), tool.contract.timeout, search)

    async def _answer(self, op: Operation, question: _Question, timeout: float) -> Outcome:
        outcome = await invoke(self.context.machine, question.invocation, timeout, self.stragglers)
        outcome = replies.interpreted(reconciliation.contract_today(self.task, op), outcome)
        if outcome.kind != "receipt" or isinstance(outcome.value, list):
            return outcome
        # Reading None as "nothing found" would turn a forgotten return into a duplicate.
        returned = self.context.excerpt(outcome.value, 200).text
        return Outcome("error", f"it must return a list of receipts, and returned {returned}")

    async def look_before(self, op: Operation, arguments: dict[str, Any]) -> ev.EarlierListing | None:
        """What matches before an attempt cannot be its receipt. None if its lookup does not go by content."""
        return await self._look_before(op, await self._question(op, arguments))

    async def look_before_request(self, op: Operation, write: Write, kept: Kept) -> ev.EarlierListing | None:
        return await self._look_before(op, self._of_request(op, write, kept))

    async def _look_before(self, op: Operation, question: _Question) -> ev.EarlierListing | None:
        if question.search is None or question.search.by_key:
            return None
        outcome = await self._answer(op, question, min(question.timeout, _LOOK_BEFORE_SECONDS))
        listing = outcome.value if outcome.kind == "receipt" else None
        return await self.context.machine.in_thread(partial(listings.earlier_listing, question.search, listing))

    async def look_up(self, op: Operation) -> Callable[[], ev.LookupFinished]:
        """Gives what makes the event, at the moment of its append."""
        machine = self.context.machine
        empty, offset = ev.LookupFinished(op.id, as_time(machine.now())), machine.clock().offset
        try:
            question = await self._question(op)
            outcome = await self._answer(op, question, question.timeout)
            if outcome.kind != "receipt":
                finished = replace(empty, error=outcome.value, retry_after=outcome.retry_after)
            elif question.search is None:
                kept = [await self._receipt(value) for value in outcome.value[: limits.RECEIPTS_PER_LOOKUP]]
                finished = replace(empty, found=len(outcome.value), receipts=tuple(kept))
            else:
                finished = await self._sifted(op, question.search, outcome.value, empty)
        except (InvalidArguments, Denied) as error:
            finished = replace(empty, error=shorten(str(error)))
        except _CannotTell as why:
            finished = replace(empty, doubt=str(why))
        # Had the time been set back meanwhile, the lookup would seem to have begun later.
        return lambda: replace(finished, started=empty.started + timedelta(seconds=machine.clock().offset - offset))

    async def _sifted(
        self, op: Operation, search: matching.Search, listing: list[Any], empty: ev.LookupFinished
    ) -> ev.LookupFinished:
        findings = await self._findings(op, search, listing)
        is_whole = len(findings.items) == len(search.sought)
        if not (is_whole or findings.doubt or op.state == "confirmed") and op.title in self.task.ledger.unlisted:
            unlisted = self.task.ledger.unlisted[op.title]
            findings = findings._replace(doubt=f"its lookup did not find {unlisted} either, which happened")
        keep = partial(self._as_reply, op) if op.write else self._receipt
        kept = (await keep(findings.receipts if op.size else findings.receipts[0]),) if is_whole else ()
        items = () if is_whole else findings.items
        return replace(empty, found=findings.found, receipts=kept, items=items, doubt=findings.doubt)

    async def _findings(self, op: Operation, search: matching.Search, listing: list[Any]) -> receipts.Findings:
        kinds, rivals = {each.likeness: each for each in search.kinds}, dict[str, receipts.Rival]()

        async def note(other: Operation, sought: Sequence[matching.Sought | None]) -> None:
            scope = other.earlier.scope if other.earlier else ""
            rivals[other.id] = receipts.Rival(receipts.owned(other, sought), scope, await self._receipt_of(other))

        def sift() -> receipts.Findings:
            return receipts.sift(op, search, listing, list(rivals.values()))

        for other in receipts.alike(self.task, op, search):
            await note(other, [kinds.get(each) for each in other.earlier.likenesses] if other.earlier else ())
        findings = await self.context.machine.in_thread(sift)
        if not (akin := receipts.akin(self.task, op, search, findings)):
            return findings
        for other in akin:
            with suppress(InvalidArguments, _CannotTell):  # then only its likeness is known
                if (theirs := await self._search_of(other, op)) is not None:
                    await note(other, theirs.sought)
        return await self.context.machine.in_thread(sift)

    async def _search_of(self, other: Operation, op: Operation) -> matching.Search | None:
        """Of another call of this operation's tool."""
        if other.write is not None:
            return (await self._question(other)).search
        tool = self.offer_for(op).tool
        return tool.search(other.key, await self._arguments(tool, other))

    async def _receipt_of(self, op: Operation) -> Any:
        try:
            receipt = await self.unpack(op.receipt or Payload())
        except Damaged:
            if op.write is None:
                raise
            return None  # a reply is kept only as well as the store allows
        is_message = self.task.setup.starts_anew and op.write is not None and replays.kept_reply(op) is not None
        return receipt.partition("\r\n\r\n")[2] if is_message else receipt

    async def _as_reply(self, op: Operation, entry: object) -> Payload:
        """It stands in for the reply that was lost, and like that it stays out of the log."""
        data = b"" if op.receipt else json.dumps(entry, ensure_ascii=False).encode(errors="replace")[:KEPT_REPLY_BYTES]
        with_repository = partial(self.context.with_repository, self.task.id, "values")
        return Payload("an entry that matches it", await request_store.stored(self.context, with_repository, data))

    async def _receipt(self, value: object) -> Payload:
        try:
            return await self.pack(value)
        except DeadreckonError:
            return self.context.excerpt(value)
