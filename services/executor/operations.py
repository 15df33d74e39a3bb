"""Attempts and lookups: claim, invoke, commit."""

import copy
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectSendStream
from msgspec import structs

from deadreckon.errors import DeadreckonError, Denied
from deadreckon.projections.decide import gate
from deadreckon.projections.decide.attempts import Meaning, Outcome, fingerprint
from deadreckon.projections.decide.wants import Claim
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.values import Payload, shorten
from deadreckon.services.executor.builtin.commands import clear_spool
from deadreckon.services.executor.commit import Commit, keep_as_evidence
from deadreckon.services.executor.footprint import leaving_footprint
from deadreckon.services.executor.invocation import Invocation, bound, invoke, invoke_built_in
from deadreckon.services.executor.lease import Fenced, Lease
from deadreckon.services.executor.program import Offer
from deadreckon.services.executor.toolset import Toolset
from deadreckon.tools.arguments import canonical_json
from deadreckon.tools.defaults import Default, gained
from deadreckon.tools.definition import Call, InvalidArguments, Signature, Tool


@dataclass(frozen=True)
class _Prepared:
    signature: Signature
    arguments: dict[str, Any]
    meaning: Meaning


class Operations:
    def __init__(self, lease: Lease, toolset: Toolset, stragglers: TaskGroup) -> None:
        self._lease, self._toolset, self._stragglers = lease, toolset, stragglers
        self._context = lease.context

    def _call(self, op: Operation, attempt: int) -> Call:
        state = self._lease.state
        undoes_key = state.ledger.operations[op.undoes].key if op.undoes else None
        return Call(op.key, attempt, self._lease.folder, op.owner or state.id, op.id, op.intended_at, undoes_key)

    def _offer(self, op: Operation) -> Offer:
        if self._lease.program is not None and (offer := self._lease.program.offer_for(op)) is not None:
            return offer
        if (tool := self._toolset.tools.get(op.tool)) is None:
            raise InvalidArguments(f"there is no tool named {op.tool!r}. There are: {', '.join(self._toolset.tools)}.")
        return Offer(tool)

    async def _prepare(self, op: Operation, *, to_send: bool) -> _Prepared:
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
                if lost and to_send and op.undoes is None:
                    raise InvalidArguments(f"its first attempt had {lost[0]}, which the tool no longer takes")
            # A copy, since a tool may change what it is given, and the next attempt must not see that.
            arguments, canonical = tool.validate(copy.deepcopy(given))
            if to_send and self._is_resend(op) and (added := gained(first, self._defaults(tool, stated, arguments))):
                raise InvalidArguments(f"the tool now adds {added[0]}, which its first attempt did not have")
        except InvalidArguments as error:
            raise InvalidArguments(f"the arguments do not fit {op.tool}: {error}") from error
        if op.undoes is None and not op.attempts:
            self._toolset.refuse_masks(tool, canonical, self._context.log.mask)
        if op.undoes is None:
            meaning = Meaning(fingerprint(op.tool, canonical))
            if not op.attempts and tool.contract.effect == "external" and op.tool not in self._toolset.built_in:
                meaning = await self._first_meaning(tool, meaning.fingerprint, stated, arguments)
            return _Prepared(tool.signature, arguments, meaning)
        if tool.undo_signature is None:
            raise InvalidArguments(f"{op.tool} no longer has an undo")
        undone = state.ledger.operations[op.undoes]
        if undone.by_word_alone and "receipt" in tool.undo_signature.parameters:
            raise InvalidArguments(f"the undo needs a receipt, and {undone.id} was resolved without --receipt")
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

    async def attempt(self, op: Operation) -> None:
        lease, machine = self._lease, self._context.machine
        try:
            caller, prepared = self._offer(op).caller, await self._prepare(op, to_send=True)
        except InvalidArguments as error:
            reason = shorten(str(error))
            await lease.decide(lambda _: gate.refusal(op, reason) if op.state in ("intended", "unknown") else None)
            return
        event = await lease.decide(
            lambda _: lease.advance(Claim(op, prepared.meaning, lease.epoch, machine.clock())).append
        )
        if event is None or not isinstance(claim := event.body, ev.AttemptStarted):
            return
        # CLAIM-FIRST: the attempt is durably in the log.
        if not lease.held:
            await keep_as_evidence(lease, op, claim.attempt, Outcome("refusal", "its worker lost the lease first"))
            raise Fenced
        invocation = bound(prepared.signature, self._call(op, claim.attempt), prepared.arguments, caller)
        with ExitStack() as stack:
            if claim.contract.effect == "workspace":
                journal = stack.enter_context(
                    leaving_footprint(lease, op.id, complete=self._toolset.is_file_tool(op.tool))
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
            on_late = partial(keep_as_evidence, self._lease, op, claim.attempt)
            began, outcome = machine.now(), await invoke(machine, invocation, timeout, self._stragglers, on_late)
            # A tool that gave up waiting for a child or a process pool has raised, and that may still send.
            bears_on_lookup = outcome.kind == "error" and outcome.over and claim.contract.settle_within is not None
            return replace(outcome, over=False) if bears_on_lookup and machine.has_children_since(began) else outcome
        # While its thread runs it may write, so nothing else may begin.
        sink, late = anyio.create_memory_object_stream[Outcome](1)
        with sink, late:
            outcome = await invoke(machine, invocation, timeout, self._stragglers, partial(_hand_over, sink))
            if not outcome.over:
                await self._lease.stall(
                    "tools", TimeoutError(f"{op.id} ({op.tool}) is past its timeout, and still runs")
                )
            return outcome if outcome.over else await late.receive()

    async def look_up(self, op: Operation) -> None:
        machine = self._context.machine
        started, offset = datetime.fromtimestamp(machine.now(), UTC), machine.clock().offset
        try:
            (tool, caller), prepared = self._offer(op), await self._prepare(op, to_send=False)
            if tool.lookup_signature is None:
                raise InvalidArguments(f"{op.tool} no longer has a lookup")
            invocation = bound(tool.lookup_signature, self._call(op, len(op.attempts)), prepared.arguments, caller)
            outcome = await invoke(machine, invocation, tool.contract.timeout, self._stragglers)
        except (InvalidArguments, Denied) as error:
            outcome = Outcome("error", shorten(str(error)))
        if outcome.kind != "receipt":
            finished = ev.LookupFinished(op.id, started, error=outcome.value, retry_after=outcome.retry_after)
        elif not isinstance(outcome.value, list):
            # Reading None as "nothing found" would turn a forgotten return into a duplicate.
            returned = self._context.excerpt(outcome.value, 200).text
            error_text = f"it must return a list of receipts, and returned {returned}"
            finished = ev.LookupFinished(op.id, started, error=error_text)
        else:
            receipts = [await self._receipt(value) for value in outcome.value[: limits.RECEIPTS_PER_LOOKUP]]
            finished = ev.LookupFinished(op.id, started, len(outcome.value), tuple(receipts))

        def by_todays_clock(_: Task) -> ev.LookupFinished:
            """The event's stamp is taken now. Had the time been set back, the lookup would seem to have begun later."""
            return structs.replace(finished, started=started + timedelta(seconds=machine.clock().offset - offset))

        await self._lease.decide(by_todays_clock)

    async def _receipt(self, value: object) -> Payload:
        try:
            return await self._lease.pack(value)
        except DeadreckonError:
            return self._context.excerpt(value)


async def _hand_over(sink: MemoryObjectSendStream[Outcome], outcome: Outcome) -> None:
    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
        await sink.send(outcome)
