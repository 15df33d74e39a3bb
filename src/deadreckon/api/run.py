"""One run of a task's own loop, under one lease. This runs on our loop, unless it says otherwise."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import anyio

from deadreckon import errors
from deadreckon.api import outcomes
from deadreckon.api.engine import Engine
from deadreckon.api.entering import Entry, acquire, register
from deadreckon.api.finishing_order import FinishingOrder
from deadreckon.api.path import Path, Step
from deadreckon.errors import LeaseLost, NotFound, Stopped, UsageError
from deadreckon.projections import budget, dispatch, own_loop
from deadreckon.projections.ledger import Operation
from deadreckon.projections.task import Task
from deadreckon.runtime.groups import alongside
from deadreckon.runtime.log import Decide
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Payload, Snapshot, Usage, shorten
from deadreckon.services.executor import footprint
from deadreckon.services.executor.lease import Fenced, Lease, answer_heartbeats
from deadreckon.services.executor.mcp_tools import McpTools
from deadreckon.services.executor.program import Offer, Program
from deadreckon.services.executor.session import Session
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.storage.jsonable import jsonable
from deadreckon.tool_arguments import canonical_json
from deadreckon.tools import InvalidArguments

StepKind = Literal["step", "turn", "state"]

_DRAIN_SECONDS = 10.0
_POLL_SECONDS = 0.5
# Calls that a program makes side by side reach us in any order.
_OFFER_SECONDS = 1.0
_CATCH_UP_SECONDS = 3.0
# Each call that waits looks at every event, so the rest of a large batch queue before they are recorded.
_CALLS_AT_ONCE = 16


@dataclass(frozen=True)
class Intent:
    name: str
    offer: Offer
    arguments: dict[str, Any]
    digest: str
    guarded: bool = False
    repeat_of: str | None = None
    for_this_call_only: bool = False


class Run:
    def __init__(self, lease: Lease, program: Program, session: Session, entry: Entry) -> None:
        self._lease, self._program, self._session, self._entry = lease, program, session, entry
        self._context, self.state = lease.context, lease.state
        self._serving = True
        self._calling = Counter[str]()
        self._blocked: list[Operation] = []
        self._room = anyio.CapacityLimiter(_CALLS_AT_ONCE)
        self._turns_cleared: set[str] = set()
        self._began_with = len(self.state.calls), len(self.state.steps)
        self.path, self.order = Path(self.state), FinishingOrder(self.state)
        program.may_begin = lambda op: self._rival(op) is None and self._missed_before(op) is None

    @property
    def folder(self) -> str | None:
        return str(self._lease.folder) if self._lease.folder else None

    async def serve(self) -> None:
        await self._session.run()
        self._serving = False

    @property
    def _has_task(self) -> bool:
        return self._serving and (self._lease.held or self._lease.lapsed)

    def _hindrance(self) -> errors.DeadreckonError | None:
        state = self.state
        if state.stopped or state.withdrawal is not None:
            return Stopped(f"{state.id} was stopped. To let it go on: deadreckon send {state.id} TEXT")
        if (failure := state.failure) is not None:
            return errors.DeadreckonError(f"{state.id} failed: {failure.reason}")
        return None if self._has_task else self._lost()

    def _check(self) -> None:
        if (error := self._hindrance()) is not None:
            raise error

    def _lost(self) -> LeaseLost:
        return LeaseLost(f"this run no longer has {self.state.id}: its lease or its folder is gone. Run it again.")

    async def _append(self, decide: Decide) -> None:
        def checked(state: Task) -> ev.Body | None:
            self._check()
            return decide(state)

        try:
            await self._lease.decide(checked)
        except Fenced:
            raise self._lost() from None

    async def _until(self, done: Callable[[], bool], matters: Callable[[Task], bool] | None = None) -> None:
        stalled_since: float | None = None
        while True:
            seen, now = self.state.seq, anyio.current_time()
            if done():
                return
            stalled_since = (stalled_since or now) if self.state.stall else None
            if self.state.stall and stalled_since and now - stalled_since > self._context.settings.wait:
                raise errors.Unavailable(f"{self.state.id}: {self.state.stall.reason}")
            await self._lease.task.changed(seen, _POLL_SECONDS, matters)

    async def begin(self) -> None:
        def recovered() -> bool:
            if self.state.question is not None:
                raise outcomes.needs_person(self.state, self._context.machine.now())
            self._check()
            return self.state.lease is not None and self.state.lease.ready and not self.state.recovery_wanted

        await self._until(recovered)
        await self.offer(self._entry.tools)

    async def offer(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            await self._declare(offer)
            self._program.by_tool[offer.tool.name] = offer
        self._program.nudge()

    def unsettled(self) -> list[Operation]:
        state = self.state
        if not self._has_task:
            raise self._lost()
        return [op for op in (state.active | state.watched).values() if not op.doubt_accepted]

    async def receipt(self, op_id: str) -> Any:
        if (op := self.state.operations.get(op_id)) is None or op.state != "confirmed":
            raise NotFound(f"{self.state.id} has no confirmed operation {op_id}")
        return await self._context.unpack(self.state.id, op.receipt or Payload())

    async def _declare(self, offer: Offer) -> None:
        name, contract, reach = offer.tool.name, offer.tool.contract, offer.tool.reach
        if own_loop.is_declared(self.state, name, contract, reach, offer.tool.shape):
            return self._check()

        def declared(state: Task) -> ev.ToolsLoaded | None:
            in_use = {*self._program.by_tool, *+self._calling}
            if problem := own_loop.lack_of_room(state, name, in_use):
                raise UsageError(problem)
            return own_loop.declaration(state, name, contract, reach, in_use, offer.tool.shape)

        return await self._append(declared)

    async def call(self, intent: Intent) -> Any:
        place = object()

        def make_room() -> None:
            with suppress(RuntimeError):  # it has done so already
                self._room.release_on_behalf_of(place)

        self._calling[intent.offer.tool.name] += 1
        try:
            if (op := self.state.calls.get(intent.name)) is None or op.state == "intended":
                try:
                    self._room.acquire_on_behalf_of_nowait(place)
                except anyio.WouldBlock:
                    await self._room.acquire_on_behalf_of(place)
            return await self._call(intent, make_room)
        finally:
            self._calling[intent.offer.tool.name] -= 1
            make_room()

    async def _call(self, intent: Intent, make_room: Callable[[], None]) -> Any:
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
            if name not in self.state.calls:
                await self._record_failures(name)
                args, key = await self._lease.pack(intent.arguments), self._context.new_key()
                terms = intent.digest, intent.guarded, intent.repeat_of

                def intended(state: Task) -> ev.CallIntended | None:
                    taken = name in state.calls or name in state.steps
                    return None if taken else ev.CallIntended(state.op_id(), key, name, tool, args, *terms)

                await self._append(intended)
                await self._refuse_conflict(intent)
            else:
                program.nudge()
            self._check()
            return await self._outcome(self.state.calls[name], make_room)
        finally:
            program.awaited.remove(name)
            if (op := self.state.calls.get(name)) is None or op.state == "intended":
                program.nudge()  # it no longer keeps later calls waiting
            elif not any(op.id in ops for ops in (self.state.open, self.state.watched, self.state.unverified)):
                program.by_call.pop(name, None)

    async def _refuse_conflict(self, intent: Intent) -> None:
        if intent.name in self.state.steps:
            raise UsageError(f"{self.state.id}: {intent.name!r} names a recorded step. Give this call another name.")
        if (op := self.state.calls.get(intent.name)) is not None and not await self._means_the_same(op, intent):
            raise UsageError(f"{self.state.id}: {own_loop.conflict(op)}")

    async def _means_the_same(self, op: Operation, intent: Intent) -> bool:
        """Whether the caller states the same, or the tool would get the same as at the operation's first attempt."""
        tool = intent.offer.tool
        if op.tool != tool.name or op.digest == intent.digest:
            return op.tool == tool.name
        stated = await self._context.unpack(self.state.id, op.args)
        if canonical_json(stated) == canonical_json(intent.arguments):
            return True
        defaults = await self._context.unpack(self.state.id, op.defaults or Payload([]))
        try:
            then = tool.validate(tool.restated(stated, defaults)[0])[0]
        except InvalidArguments:
            return False
        return tool.in_effect(then) == tool.in_effect(tool.validate(intent.arguments)[0])

    def _rival(self, op: Operation) -> own_loop.Obstacle | None:
        return own_loop.rival(self.state, op, self.path.is_reached)

    def _missed_before(self, op: Operation) -> str | None:
        is_new_action = op.state == "intended" and self.state.contracts[op.tool].effect == "external"
        return self.path.missed_before(op) if is_new_action else None

    async def _outcome(self, op: Operation, make_room: Callable[[], None]) -> Any:
        state, machine, began = self.state, self._context.machine, anyio.current_time()
        progress, progress_at, was_behind = self.path.progress, began, False

        def settled() -> bool:
            nonlocal progress, progress_at, was_behind
            if op.state == "confirmed":
                return True
            if op.state == "attempted" and self._has_task:
                return False
            self._check()
            if op.id not in state.open:
                raise outcomes.failed(state, op)
            now, waited = machine.now(), anyio.current_time() - began
            obstacle = own_loop.obstacle(state, op, now, self._program.can_run)
            if obstacle is None and not self._program.may_begin(op):
                was_behind = True
                if progress is None or progress != self.path.progress:
                    progress, progress_at = self.path.progress, anyio.current_time()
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
            self._blocked.append(op)
            raise outcomes.blocked(state, op, obstacle)

        while op.state != "confirmed":
            await self._until(settled, lambda _: op.state != "attempted" or not self._lease.held)
            if (missed := self._missed_before(op)) is not None:
                await self.leave_path(f"this run came to {op.name!r} without {missed!r}, which an earlier run recorded")
        return await self._context.unpack(state.id, op.receipt or Payload())

    async def leave_path(self, reason: str) -> NoReturn:
        await self._append(lambda state: None if state.program.left else ev.PathLeft(shorten(reason)))
        raise outcomes.path_left(self.state, reason)

    async def _record_failures(self, next_name: str) -> None:
        """The program goes on to something new, so whatever it caught is now part of its path."""
        for each in self.path.take_failures(next_name):
            if each.cancelled_after is not None and (self._blocked or self._entry.on_demand):
                continue  # the cause is a call that waited for a person, or the program only passes calls on
            error = self._context.inline(each.error) if each.error else None
            terms = each.reason, error, each.cancelled_after, self.path.covered_by(each.step)
            await self._append(lambda _: ev.StepFailed(each.step.name, *terms))  # noqa: B023

    def receipt_at_hand(self, intent: Intent) -> Payload | None:
        """For any thread: the receipt of an earlier run's call, if making the call again would change nothing."""
        state, tool = self.state, intent.offer.tool
        op, offered = state.calls.get(intent.name), self._program.by_tool.get(tool.name)
        if op is None or op.state != "confirmed" or op.receipt is None or op.receipt.blob is not None:
            return None
        same = offered is not None and offered.tool is tool and (op.tool, op.digest) == (tool.name, intent.digest)
        return op.receipt if same and op.id not in state.watched and self._hindrance() is None else None

    def recall_at_hand(self, name: str, kind: StepKind | None) -> tuple[bool, Any] | None:
        """For any thread: what `recall` gives, unless that takes the store or is an error."""
        if (step := self.state.steps.get(name)) is not None:
            return (True, step.value.value) if step.value.blob is None else None
        is_plain = kind != "turn" or not budget.is_limited(self.state)
        return (False, None) if is_plain and name not in self.state.calls and self._hindrance() is None else None

    async def recall(self, name: str, kind: StepKind | None = None) -> tuple[bool, Any]:
        """If the name is that of a turn that is yet to be taken, this raises past a limit."""
        if name in self.state.calls:
            raise UsageError(f"{self.state.id}: {name!r} names a call. Give this step another name.")
        if (step := self.state.steps.get(name)) is None:
            self._check()
            if kind == "turn":
                await self._clear_turn(name)
            return False, None
        return True, await self._context.unpack(self.state.id, step.value)

    async def _clear_turn(self, name: str) -> None:
        if (limit := budget.limit_reached(self.state)) is not None:
            await self._append(lambda _: ev.TaskFailed("limit", limit))
            self._check()
        self._turns_cleared.add(name)

    async def begin_step(self, name: str) -> None:
        await self._record_failures(name)
        try:
            self._session.check_files()
        except errors.WorkspaceGone:
            raise self._lost() from None
        await self._append(lambda _: ev.StepStarted(name))

    def journalling(self, name: str) -> AbstractContextManager[None]:
        """For the thread or coroutine that runs a step."""
        return footprint.step_footprint(self._lease, name)

    async def record(self, name: str, kind: StepKind, value: Any, usage: Usage, step: Step | None) -> Any:
        """The first value under a name stands, and is what comes back."""
        lease, with_files = self._lease, kind == "step"
        if (recalled := await self.recall(name, None if name in self._turns_cleared else kind))[0]:
            return recalled[1]
        if with_files and lease.folder is not None and self._context.log.mask.finds_in(value):
            raise UsageError(
                f"the value of {name!r} holds a secret. It would come back masked, and could be written over the "
                "secret. Read and write such a file within one step."
            )
        self.path.note_success(name)
        await self._record_failures(name)
        payload, covers = await lease.pack(value), self.path.covered_by(step) if step else ()

        def recorded(snapshot: Snapshot | None) -> ev.StepRecorded | None:
            self._check()
            taken = name in self.state.steps or name in self.state.calls
            began = step.began_n if step and self.state.n > step.began_n + (snapshot is not None) else None
            return None if taken else ev.StepRecorded(name, kind, payload, usage, snapshot, covers, began)

        async def take() -> Snapshot | None:
            self._session.check_folder()
            return await lease.checkpoint()

        try:
            if with_files and lease.folder is not None:
                async with self._program.working:
                    await lease.commit(take, recorded)
                footprint.forget_step(lease, name)
            else:
                await lease.decide(lambda _: recorded(None))
        except (Fenced, errors.WorkspaceGone):
            raise self._lost() from None
        return (await self.recall(name))[1]

    async def end(self, error: BaseException | None, answer: object) -> None:
        """A program that was interrupted, or that waits for a person, has neither finished nor failed."""
        state = self.state
        with anyio.move_on_after(_DRAIN_SECONDS):
            await self._until(lambda: not state.in_flight or not self._serving)
        if error is None:
            await self._finish(answer)
        elif isinstance(error, Exception | SystemExit) and not isinstance(error, LeaseLost):
            with suppress(errors.DeadreckonError, Fenced):
                await self._fail(error)
        with anyio.move_on_after(self._context.settings.wait if error is None else _DRAIN_SECONDS):
            await self._until(self._is_done)
        if error is None and not self._serving and not state.closed:  # the last files were not committed
            self._check()

    async def _fail(self, error: BaseException) -> None:
        """Each failed call that ended the block gives up its name, so that the next run tries it anew."""
        if self.state.answer is not None:  # it was finished, and this run has added nothing
            return
        reason, calls = shorten(errors.describe(error)), outcomes.failed_calls(error)
        await self._append(lambda _: ev.TaskFailed("program", reason, calls[0] if calls else None))
        for call in calls[1:]:
            await self._lease.append(ev.TaskFailed("program", reason, call))

    async def _finish(self, answer: object) -> None:
        state = self.state
        if state.program.left is not None:
            return
        with suppress(Stopped):
            if (missed := self.path.missed_action()) is not None:
                if self._began_with != (len(state.calls), len(state.steps)):  # else it only looked, or settled
                    await self.leave_path(f"this run ended without {missed!r}, which an earlier run recorded")
            elif own_loop.promised(state) or any(op.state == "intended" for op in self._blocked):
                await self._append(lambda state: ev.PathClosed() if state.program.path else None)
            else:
                text = await self._lease.pack(answer if isinstance(answer, str) else Payload(jsonable(answer)).text)
                await self._append(lambda state: ev.ProgramFinished(text) if state.answer is None else None)

    def _is_done(self) -> bool:
        state, now = self.state, self._context.machine.now()
        if not self._serving or dispatch.cannot_recover(state) or not state.exchange_over:
            return True
        return state.closed and dispatch.next_action(state, now, self._program.can_run) == dispatch.Idle()


@asynccontextmanager
async def running(engine: Engine, entry: Entry) -> AsyncIterator[Run]:
    engine.check_can_host("Set DEADRECKON_NATS_CREDENTIALS, or claim operations over NATS as docs/protocol.md shows.")
    await register(engine, entry)
    async with engine.following(entry.task_id, as_worker=True) as (context, task), alongside() as workers:
        await workers.start(answer_heartbeats, context, context.worker)
        if entry.workspace is not None:
            await workers.start(Snapshotter(context).run)
        program = Program()
        lease = Lease(context, task, await acquire(engine, context, task, entry), False, program)
        run = Run(lease, program, Session(lease, None, McpTools(), engine.group, anyio.Event(), lambda: False), entry)
        try:
            async with alongside() as serving:
                serving.start_soon(run.serve)
                await run.begin()
                yield run
        finally:
            await lease.release()
