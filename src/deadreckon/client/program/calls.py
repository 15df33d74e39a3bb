"""A run's calls: each is recorded under its name, and awaited. This runs on our loop, unless it says otherwise."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio

from deadreckon.client.program import outcomes
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.tenure import Tenure
from deadreckon.errors import NotFound, UsageError
from deadreckon.projections.decide import program as own_loop
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Payload
from deadreckon.services.executor.lease import Lease
from deadreckon.services.executor.program import Offer, Program
from deadreckon.tools.arguments import canonical_json
from deadreckon.tools.definition import InvalidArguments

# Calls that a program makes side by side reach us in any order.
_OFFER_SECONDS = 1.0
_CATCH_UP_SECONDS = 3.0
# Each call that waits looks at every event, so the rest of a large batch queue before they are recorded.
_CALLS_AT_ONCE = 16


@dataclass(frozen=True)
class NamedCall:
    name: str
    offer: Offer
    arguments: dict[str, Any]
    digest: str
    guarded: bool = False
    repeat_of: str | None = None
    for_this_call_only: bool = False


class Calls:
    def __init__(self, tenure: Tenure, lease: Lease, program: Program, entry: RunOptions) -> None:
        self._tenure, self._lease, self._program, self._entry = tenure, lease, program, entry
        self._context, self._state, self._path = lease.context, lease.state, tenure.path
        self._calling = Counter[str]()
        self._room = anyio.CapacityLimiter(_CALLS_AT_ONCE)
        program.may_begin = lambda op: self._rival(op) is None and self._missed_before(op) is None

    async def offer(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            await self._declare(offer)
            self._program.by_tool[offer.tool.name] = offer
        self._program.nudge()

    def unsettled(self) -> list[Operation]:
        state = self._state
        if not self._tenure.has_task:
            raise self._tenure.lost()
        return [op for op in (state.active | state.watched).values() if not op.doubt_accepted]

    async def receipt(self, op_id: str) -> Any:
        if (op := self._state.operations.get(op_id)) is None or op.state != "confirmed":
            raise NotFound(f"{self._state.id} has no confirmed operation {op_id}")
        return await self._context.unpack(self._state.id, op.receipt or Payload())

    async def _declare(self, offer: Offer) -> None:
        name, contract, reach = offer.tool.name, offer.tool.contract, offer.tool.reach
        if own_loop.is_declared(self._state, name, contract, reach, offer.tool.shape):
            return self._tenure.check()

        def declared(state: Task) -> ev.ToolsLoaded | None:
            in_use = {*self._program.by_tool, *+self._calling}
            if problem := own_loop.lack_of_room(state, name, in_use):
                raise UsageError(problem)
            return own_loop.declaration(state, name, contract, reach, in_use, offer.tool.shape)

        return await self._tenure.append(declared)

    async def call(self, intent: NamedCall) -> Any:
        place = object()

        def make_room() -> None:
            with suppress(RuntimeError):  # it has done so already
                self._room.release_on_behalf_of(place)

        self._calling[intent.offer.tool.name] += 1
        try:
            if (op := self._state.calls.get(intent.name)) is None or op.state == "intended":
                try:
                    self._room.acquire_on_behalf_of_nowait(place)
                except anyio.WouldBlock:
                    await self._room.acquire_on_behalf_of(place)
            return await self._call(intent, make_room)
        finally:
            self._calling[intent.offer.tool.name] -= 1
            make_room()

    async def _call(self, intent: NamedCall, make_room: Callable[[], None]) -> Any:
        name, tool, program = intent.name, intent.offer.tool.name, self._program
        if self._context.log.mask.finds_in((name, intent.arguments)):
            raise UsageError(f"the call {tool} holds a secret, which would be masked. Have the tool read it itself.")
        await self._refuse_conflict(intent)
        await self._declare(intent.offer)
        program.by_call[name] = intent.offer
        if not intent.for_this_call_only:
            program.by_tool[tool] = intent.offer
        program.awaited.append(name)
        try:
            if name not in self._state.calls:
                await self._tenure.record_failures(name)
                args, key = await self._lease.pack(intent.arguments), self._context.new_key()
                terms = intent.digest, intent.guarded, intent.repeat_of

                def intended(state: Task) -> ev.CallIntended | None:
                    taken = name in state.calls or name in state.steps
                    return None if taken else ev.CallIntended(state.op_id(), key, name, tool, args, *terms)

                await self._tenure.append(intended)
                await self._refuse_conflict(intent)
            else:
                program.nudge()
            self._tenure.check()
            return await self._outcome(self._state.calls[name], make_room)
        finally:
            program.awaited.remove(name)
            if (op := self._state.calls.get(name)) is None or op.state == "intended":
                program.nudge()  # it no longer keeps later calls waiting
            elif not any(op.id in ops for ops in (self._state.open, self._state.watched, self._state.unverified)):
                program.by_call.pop(name, None)

    async def _refuse_conflict(self, intent: NamedCall) -> None:
        if intent.name in self._state.steps:
            raise UsageError(f"{self._state.id}: {intent.name!r} names a recorded step. Give this call another name.")
        if (op := self._state.calls.get(intent.name)) is not None and not await self._means_the_same(op, intent):
            raise UsageError(f"{self._state.id}: {own_loop.conflict(op)}")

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

    def _rival(self, op: Operation) -> own_loop.Obstacle | None:
        return own_loop.rival(self._state, op, self._path.is_reached)

    def _missed_before(self, op: Operation) -> str | None:
        is_new_action = op.state == "intended" and self._state.contracts[op.tool].effect == "external"
        return self._path.missed_before(op) if is_new_action else None

    async def _outcome(self, op: Operation, make_room: Callable[[], None]) -> Any:
        state, machine, began = self._state, self._context.machine, anyio.current_time()
        progress, progress_at, was_behind = self._path.progress, began, False

        def settled() -> bool:
            nonlocal progress, progress_at, was_behind
            if op.state == "confirmed":
                return True
            if op.state == "attempted" and self._tenure.has_task:
                return False
            self._tenure.check()
            if op.id not in state.open:
                raise outcomes.failed(state, op)
            now, waited = machine.now(), anyio.current_time() - began
            obstacle = own_loop.obstacle(state, op, now, self._program.can_run)
            if obstacle is None and not self._program.may_begin(op):
                was_behind = True
                if progress is None or progress != self._path.progress:
                    progress, progress_at = self._path.progress, anyio.current_time()
                if anyio.current_time() < progress_at + _CATCH_UP_SECONDS:
                    make_room()
                    return False  # other branches of the program may still be on their way
                if (obstacle := self._rival(op)) is None:
                    return True
            elif was_behind:
                was_behind = False
                self._program.nudge()
            if obstacle is None:
                return False
            make_room()
            match obstacle:
                case own_loop.Obstacle(kind="verdict", until=float(until)) if until < now + self._context.settings.wait:
                    return False
                case own_loop.Obstacle(kind="tool") if waited < _OFFER_SECONDS:
                    return False
            if obstacle.kind != "accepted" and waited < self._entry.wait_for_person:
                return False
            self._tenure.blocked.append(op)
            raise outcomes.blocked(state, op, obstacle)

        while op.state != "confirmed":
            await self._tenure.until(settled, lambda _: op.state != "attempted" or not self._lease.held)
            if (missed := self._missed_before(op)) is not None:
                await self._tenure.leave_path(
                    f"this run came to {op.name!r} without {missed!r}, which an earlier run recorded"
                )
        return await self._context.unpack(state.id, op.receipt or Payload())

    def receipt_at_hand(self, intent: NamedCall) -> Payload | None:
        """For any thread: the receipt of an earlier run's call, if making the call again would change nothing."""
        state, tool = self._state, intent.offer.tool
        op, offered = state.calls.get(intent.name), self._program.by_tool.get(tool.name)
        if op is None or op.state != "confirmed" or op.receipt is None or op.receipt.blob is not None:
            return None
        same = offered is not None and offered.tool is tool and (op.tool, op.digest) == (tool.name, intent.digest)
        return op.receipt if same and op.id not in state.watched and self._tenure.hindrance() is None else None
