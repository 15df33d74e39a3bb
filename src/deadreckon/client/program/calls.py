"""A run's calls: each is recorded under its name, and awaited. This runs on our loop, unless it says otherwise."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import anyio

from deadreckon.client.program import outcomes
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.tenure import Tenure
from deadreckon.errors import NotFound
from deadreckon.projections.decide import reconciliation
from deadreckon.projections.decide.wants import Answer, Call, Declare, Result
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views.summary import OperationSummary, of_operation
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Payload
from deadreckon.services.executor.lease import Fenced, Lease
from deadreckon.services.executor.program import HostedRun, Offer
from deadreckon.tools.arguments import canonical_json
from deadreckon.tools.definition import InvalidArguments
from deadreckon.tools.dynamic import DynamicTool

# Calls that a program makes side by side reach us in any order.
_OFFER_SECONDS = 1.0
_CATCH_UP_SECONDS = 3.0
_NOTE_SECONDS = 2.0
_CHECK_SECONDS = 5.0
# Each call that waits looks at every event, so the rest of a large batch queue before they are recorded.
_CALLS_AT_ONCE = 16


class NamedCall(NamedTuple):
    name: str
    offer: Offer
    arguments: dict[str, Any]
    digest: str
    guarded: bool = False
    repeat_of: str | None = None
    batch: str | None = None


class _NameFreed(Exception):
    """Nothing came of the call, as after a stop that was taken back. A later run would make it anew, so we do."""


class Calls:
    def __init__(self, tenure: Tenure, lease: Lease, program: HostedRun, entry: RunOptions) -> None:
        self._tenure, self._lease, self._program, self._entry = tenure, lease, program, entry
        self._context, self._state, self._path = lease.context, lease.state, tenure.path
        self._calling = Counter[str]()
        self.catching_up: set[str] = set()
        """The calls that give other branches a while to come to what this run has missed."""
        self._in_order = asyncio.Lock()
        self._room = anyio.CapacityLimiter(_CALLS_AT_ONCE)
        program.has_reached, program.missed_before = self._path.is_reached, self._path.missed_before

    async def offer(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            await self._declare(offer)
            self._program.by_tool[offer.tool.name] = offer
        self._program.nudge()

    async def _declare(self, offer: Offer) -> None:
        """A registered program's tools also serve a task that is over, as for an undo."""
        if self._state.setup.program is not None:
            await self._lease.decide(lambda _: self._lease.advance(self._declaration(offer)).append)
            return
        await self._tenure.ask(self._declaration(offer))
        self._tenure.check()

    async def unsettled(self) -> list[OperationSummary]:
        ledger = self._state.ledger
        if not self._tenure.has_task:
            raise self._tenure.lost()
        unsettled = (ledger.active | ledger.watched).values()
        return [of_operation(self._state, op) for op in unsettled if not op.doubt_accepted]

    async def tools_needed(self) -> set[str]:
        return self._state.ledger.tools_needed

    async def next_due(self) -> float | None:
        """When the tools that this run has offered are next needed to settle something."""
        state, now = self._state, self._context.machine.now()
        if not self._tenure.has_task:
            raise self._tenure.lost()
        is_busy = state.calls_in_flight or self._lease.advance().has_work or reconciliation.decide(state, now)
        return now if is_busy else reconciliation.next_timer(state, now)

    async def duplicates(self) -> list[Operation]:
        return list(self._state.ledger.duplicated.values())

    async def receipt(self, op_id: str) -> Any:
        if (op := self._state.ledger.operations.get(op_id)) is None or op.state != "confirmed":
            raise NotFound(f"{self._state.id} has no confirmed operation {op_id}")
        return await self._context.unpack(self._state.id, op.receipt or Payload())

    def _declaration(self, offer: Offer) -> Declare:
        tool = offer.tool
        return Declare(tool.name, tool.contract, tool.reach, {*self._program.by_tool, *+self._calling}, tool.shape)

    async def call(self, intent: NamedCall) -> Any:
        place = object()

        def make_room() -> None:
            with suppress(RuntimeError):  # it has done so already
                self._room.release_on_behalf_of(place)

        self._calling[intent.offer.tool.name] += 1
        if self._room.total_tokens < self._program.calls_at_once:
            self._room.total_tokens = self._program.calls_at_once
        try:
            if (op := self._state.program.calls.get(intent.name)) is None or op.state == "intended":
                try:
                    self._room.acquire_on_behalf_of_nowait(place)
                except anyio.WouldBlock:
                    await self._room.acquire_on_behalf_of(place)
            while True:
                with suppress(_NameFreed):
                    return await self._call(intent, make_room)
        finally:
            self._calling[intent.offer.tool.name] -= 1
            make_room()

    async def _call(self, intent: NamedCall, make_room: Callable[[], None]) -> Any:
        name, tool, program = intent.name, intent.offer.tool.name, self._program
        self._context.log.mask.refuse_in_call(name, tool, intent.arguments)
        async with self._in_order:
            await self.record(intent)
        self._tenure.check()
        program.by_call[name] = intent.offer
        if not isinstance(intent.offer.tool, DynamicTool):  # which is for this call alone
            program.by_tool[tool] = intent.offer
        program.awaited.append(name)
        is_missed = False
        try:
            program.nudge()
            receipt = await self._outcome(made := self._state.program.calls[name], make_room)
            if self._entry.on_demand and made.id in self._state.ledger.unverified:  # its caller may not come back
                with anyio.move_on_after(_CHECK_SECONDS):
                    await self._tenure.until(lambda: made.id not in self._state.ledger.unverified)
            return receipt
        except anyio.get_cancelled_exc_class():
            is_missed = True
            raise
        finally:
            program.awaited.remove(name)
            self.catching_up.discard(name)
            ledger = self._state.ledger
            if (op := self._state.program.calls.get(name)) is None or op.state == "intended":
                program.nudge()  # it no longer keeps later calls waiting
            elif not any(op.id in ops for ops in (ledger.open, ledger.watched, ledger.unverified, ledger.unchecked)):
                program.by_call.pop(name, None)
            if op is not None and self._entry.on_demand:
                await self._note_delivery(op, is_missed)

    async def _note_delivery(self, op: Operation, is_missed: bool) -> None:
        """Until a proxy's caller knows that its call has happened, its next one may be the same in other words."""

        def news(_: Task) -> ev.OperationEvent | None:
            if is_missed:
                return ev.ReplyMissed(op.id) if op.external and op.guarded and not op.unsure_n else None
            return ev.ResultDelivered(op.id) if op.has_acted and op.unsure_n and not op.told_n else None

        if news(self._state) is not None:
            with anyio.move_on_after(_NOTE_SECONDS, shield=True), suppress(Fenced):
                await self._lease.decide(news)

    async def record(self, intent: NamedCall) -> None:
        if (op := self._state.program.calls.get(intent.name)) is not None:
            args, digest = op.args, op.digest if await self._means_the_same(op, intent) else intent.digest
        else:
            await self._tenure.record_failures(intent.name)
            args, digest = await self._lease.pack(intent.arguments), intent.digest
        terms = args, digest, self._context.new_key(), intent.guarded, intent.repeat_of, intent.batch
        await self._tenure.ask(Call(intent.name, self._declaration(intent.offer), *terms))

    async def _means_the_same(self, op: Operation, intent: NamedCall) -> bool:
        """Whether the caller states the same, or the tool would get the same as at the operation's first attempt."""
        tool = intent.offer.tool
        if op.tool != tool.name or op.digest == intent.digest:
            return op.tool == tool.name
        stated = await self._context.unpack(self._state.id, op.args)
        if canonical_json(stated) == canonical_json(intent.arguments):
            return True
        defaults = await self._context.unpack(self._state.id, op.defaults or Payload([]))
        try:
            then = tool.validate(tool.restated(stated, defaults)[0])[0]
        except InvalidArguments:
            return False
        return tool.in_effect(then) == tool.in_effect(tool.validate(intent.arguments)[0])

    async def _outcome(self, op: Operation, make_room: Callable[[], None]) -> Any:
        began = anyio.current_time()
        progress, progress_at, was_behind = self._path.progress, began, False
        off_path: Answer | None = None

        def is_catching_up() -> bool:
            """Other branches of the program may still be on their way to what it has missed."""
            nonlocal progress, progress_at
            if progress is None or progress != self._path.progress:
                progress, progress_at = self._path.progress, anyio.current_time()
            return anyio.current_time() < progress_at + _CATCH_UP_SECONDS

        def settled() -> bool:
            nonlocal was_behind, off_path
            if op.state == "confirmed" or (op.state == "attempted" and self._tenure.has_task):
                return op.state == "confirmed"
            self._tenure.check()
            answer = self._lease.advance(Result(op)).answer
            is_behind = answer is not None and answer.kind in ("rival", "off path")
            if was_behind and not is_behind:
                self._program.nudge()
            was_behind = is_behind
            self.catching_up.discard(op.name or "")
            if answer is None:
                return False
            if answer.kind == "failed":
                raise self._failure(op)
            make_room()
            if answer.kind == "off path" or (is_behind and is_catching_up()):
                self.catching_up.add(op.name or "")
            if is_behind and is_catching_up():
                return False
            off_path = answer if answer.kind == "off path" else None
            if off_path is not None or self._waits_out(answer, anyio.current_time() - began):
                return off_path is not None
            self._tenure.blocked.append(op)
            raise outcomes.blocked(self._state, op, answer)

        await self._tenure.until(settled, lambda _: op.state != "attempted" or not self._lease.held)
        if off_path is not None:
            await self._tenure.leave_path(off_path.reason)
        return await self._context.unpack(self._state.id, op.receipt or Payload())

    def _failure(self, op: Operation) -> Exception:
        has_name = self._state.program.calls.get(op.name or "") is op
        return outcomes.failed(self._state, op) if has_name or self._state.life.is_over else _NameFreed()

    def _waits_out(self, obstacle: Answer, waited: float) -> bool:
        if obstacle.until is not None and obstacle.until < self._context.machine.now() + self._context.settings.wait:
            return True
        if obstacle.kind == "tool" and waited < _OFFER_SECONDS:
            return True
        return obstacle.kind != "accepted" and waited < self._entry.wait_for_person

    def receipt_at_hand(self, intent: NamedCall) -> Payload | None:
        """For any thread: the receipt of an earlier run's call, if making the call again would change nothing."""
        state, tool = self._state, intent.offer.tool
        op, offered = state.program.calls.get(intent.name), self._program.by_tool.get(tool.name)
        if op is None or op.state != "confirmed" or op.receipt is None or op.receipt.blob is not None:
            return None
        same = offered is not None and offered.tool is tool and (op.tool, op.digest) == (tool.name, intent.digest)
        return op.receipt if same and op.id not in state.ledger.watched and self._tenure.hindrance() is None else None
