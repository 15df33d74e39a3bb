"""One run of a task's own loop, under one lease. This runs on our loop, unless it says otherwise."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import anyio
from msgspec.structs import replace

from deadreckon import errors
from deadreckon.api import outcomes
from deadreckon.api.engine import Engine
from deadreckon.errors import LeaseLost, NotFound, Refused, Stopped, UsageError
from deadreckon.projections import dispatch, own_loop
from deadreckon.projections.ledger import Operation
from deadreckon.projections.task import Task
from deadreckon.runtime.context import Context
from deadreckon.runtime.groups import alongside
from deadreckon.runtime.log import Decide, TaskLog
from deadreckon.schemas import events as ev
from deadreckon.schemas.commands import Resume, Submit
from deadreckon.schemas.values import FilesChoice, Payload, Setup, Snapshot, Usage, shorten
from deadreckon.services.executor.lease import ACTOR, Fenced, Lease, answer_heartbeats
from deadreckon.services.executor.mcp_tools import McpTools
from deadreckon.services.executor.program import Offer, Program
from deadreckon.services.executor.session import Session
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.storage.jsonable import jsonable

StepKind = Literal["step", "turn", "state"]

_DRAIN_SECONDS = 10.0
_POLL_SECONDS = 0.5
# Calls that a program makes side by side reach us in any order.
_OFFER_SECONDS = 1.0


@dataclass(frozen=True)
class Entry:
    task_id: str
    setup: Setup
    description: str
    tools: Sequence[Offer] = ()
    files: FilesChoice | None = None
    wait_for_person: float = 0.0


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
        self._calling: list[str] = []
        self._blocked: list[Operation] = []

    @property
    def folder(self) -> str | None:
        return str(self._lease.folder) if self._lease.folder else None

    async def serve(self) -> None:
        await self._session.run()
        self._serving = False

    def _hindrance(self) -> errors.DeadreckonError | None:
        state = self.state
        if state.stopped or state.withdrawal is not None:
            return Stopped(f"{state.id} was stopped. To let it go on: deadreckon send {state.id} TEXT")
        if (failure := state.failure) is not None:
            return errors.DeadreckonError(f"{state.id} failed: {failure.reason}")
        return None if self._serving and self._lease.held else self._lost()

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
        if not self._serving or not self._lease.held:
            raise self._lost()
        return [op for op in (state.open | state.watched).values() if not op.doubt_accepted]

    async def receipt(self, op_id: str) -> Any:
        if (op := self.state.operations.get(op_id)) is None or op.state != "confirmed":
            raise NotFound(f"{self.state.id} has no confirmed operation {op_id}")
        return await self._context.unpack(self.state.id, op.receipt or Payload())

    async def _declare(self, offer: Offer) -> None:
        name, contract, reach = offer.tool.name, offer.tool.contract, offer.tool.reach
        if own_loop.is_declared(self.state, name, contract, reach):
            return self._check()

        def declared(state: Task) -> ev.ToolsLoaded | None:
            in_use = {*self._program.by_tool, *self._calling}
            if problem := own_loop.lack_of_room(state, name, in_use):
                raise UsageError(problem)
            return own_loop.declaration(state, name, contract, reach, in_use)

        return await self._append(declared)

    async def call(self, intent: Intent) -> Any:
        self._calling.append(intent.offer.tool.name)
        try:
            return await self._call(intent)
        finally:
            self._calling.remove(intent.offer.tool.name)

    async def _call(self, intent: Intent) -> Any:
        name, tool, program, hashed = intent.name, intent.offer.tool.name, self._program, intent.digest
        if self._context.log.mask.finds_in((name, intent.arguments)):
            raise UsageError(f"the call {tool} holds a secret, which would be masked. Have the tool read it itself.")
        self._refuse_conflict(name, tool, hashed)
        await self._declare(intent.offer)
        program.by_call[name] = intent.offer
        if not intent.for_this_call_only:
            program.by_tool[tool] = intent.offer
        program.awaited.append(name)
        try:
            if name not in self.state.calls:
                args, key = await self._lease.pack(intent.arguments), self._context.new_key()
                terms = hashed, intent.guarded, intent.repeat_of

                def intended(state: Task) -> ev.CallIntended | None:
                    self._refuse_conflict(name, tool, hashed)
                    return (
                        None if name in state.calls else ev.CallIntended(state.op_id(), key, name, tool, args, *terms)
                    )

                await self._append(intended)
            else:
                program.nudge()
            self._check()
            return await self._outcome(self.state.calls[name])
        finally:
            program.awaited.remove(name)
            if (op := self.state.calls.get(name)) is None or op.state == "intended":
                program.nudge()  # it no longer keeps later calls waiting
            elif not any(op.id in ops for ops in (self.state.open, self.state.watched, self.state.unverified)):
                program.by_call.pop(name, None)

    def _refuse_conflict(self, name: str, tool: str, hashed: str) -> None:
        if name in self.state.steps:
            raise UsageError(f"{self.state.id}: {name!r} names a recorded step. Give this call another name.")
        if (op := self.state.calls.get(name)) is not None and (conflict := own_loop.conflict(op, tool, hashed)):
            raise UsageError(f"{self.state.id}: {conflict}")

    async def _outcome(self, op: Operation) -> Any:
        state, machine, began = self.state, self._context.machine, anyio.current_time()

        def settled() -> bool:
            if op.state == "confirmed":
                return True
            if op.state != "attempted" or not self._serving or not self._lease.held:
                self._check()
            if op.id not in state.open:
                raise outcomes.failed(state, op)
            now, waited = machine.now(), anyio.current_time() - began
            match obstacle := own_loop.obstacle(state, op, now, self._program.can_run):
                case None:
                    return False
                case own_loop.Obstacle(kind="verdict", until=float(until)) if until < now + self._context.settings.wait:
                    return False
                case own_loop.Obstacle(kind="tool") if waited < _OFFER_SECONDS:
                    return False
            if obstacle.kind != "accepted" and waited < self._entry.wait_for_person:
                return False
            self._blocked.append(op)
            raise outcomes.blocked(state, op, obstacle)

        await self._until(settled, lambda _: op.state != "attempted" or not self._lease.held)
        return await self._context.unpack(state.id, op.receipt or Payload())

    def receipt_at_hand(self, intent: Intent) -> Payload | None:
        """For any thread: the receipt of an earlier run's call, if making the call again would change nothing."""
        state, tool = self.state, intent.offer.tool
        op, offered = state.calls.get(intent.name), self._program.by_tool.get(tool.name)
        if op is None or op.state != "confirmed" or op.receipt is None or op.receipt.blob is not None:
            return None
        same = offered is not None and offered.tool is tool and not own_loop.conflict(op, tool.name, intent.digest)
        return op.receipt if same and op.id not in state.watched and self._hindrance() is None else None

    def recall_at_hand(self, name: str) -> tuple[bool, Any] | None:
        """For any thread: what `recall` gives, unless that takes the store or is an error."""
        if (step := self.state.steps.get(name)) is not None:
            return (True, step.value.value) if step.value.blob is None else None
        return (False, None) if name not in self.state.calls and self._hindrance() is None else None

    async def recall(self, name: str) -> tuple[bool, Any]:
        if name in self.state.calls:
            raise UsageError(f"{self.state.id}: {name!r} names a call. Give this step another name.")
        if (step := self.state.steps.get(name)) is None:
            self._check()
            return False, None
        return True, await self._context.unpack(self.state.id, step.value)

    async def record(self, name: str, kind: StepKind, value: Any, usage: Usage, *, with_files: bool) -> Any:
        """The first value under a name stands, and is what comes back."""
        lease = self._lease
        if (recalled := await self.recall(name))[0]:
            return recalled[1]
        payload = await lease.pack(value)

        def recorded(snapshot: Snapshot | None) -> ev.StepRecorded | None:
            self._check()
            taken = name in self.state.steps or name in self.state.calls
            return None if taken else ev.StepRecorded(name, kind, payload, usage, snapshot)

        async def take() -> Snapshot | None:
            self._session.check_folder()
            return await lease.checkpoint()

        try:
            if with_files and lease.folder is not None:
                async with self._program.working:
                    await lease.commit(take, recorded)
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
        if error is None and not any(op.state == "intended" for op in self._blocked):
            await self._finish(answer)
        elif isinstance(error, Exception) and not isinstance(error, LeaseLost):
            with suppress(errors.DeadreckonError, Fenced):
                await self._fail(error)
        with anyio.move_on_after(self._context.settings.wait if error is None else _DRAIN_SECONDS):
            await self._until(self._is_done)
        if error is None and not self._serving and not state.closed:  # the last files were not committed
            self._check()

    async def _fail(self, error: Exception) -> None:
        """Each failed call that ended the block gives up its name, so that the next run tries it anew."""
        reason, calls = shorten(errors.describe(error)), outcomes.failed_calls(error)
        await self._append(lambda _: ev.TaskFailed("program", reason, calls[0] if calls else None))
        for call in calls[1:]:
            await self._lease.append(ev.TaskFailed("program", reason, call))

    async def _finish(self, answer: object) -> None:
        text = await self._lease.pack(answer if isinstance(answer, str) else Payload(jsonable(answer)).text)
        with suppress(Stopped):
            await self._append(lambda state: ev.ProgramFinished(text) if state.answer is None else None)

    def _is_done(self) -> bool:
        state, now = self.state, self._context.machine.now()
        if not self._serving or dispatch.cannot_recover(state) or not state.exchange_over:
            return True
        return state.closed and dispatch.next_action(state, now, self._program.can_run) == dispatch.Idle()


async def _register(engine: Engine, entry: Entry) -> None:
    client, task_id, setup = engine.client, entry.task_id, entry.setup
    try:
        state = await client.task(task_id)
    except NotFound:
        with suppress(Refused):  # another run made it just now
            await client.command(Submit, task_id, prompt=entry.description, setup=setup)
        return
    if state.erasure is not None or not state.readable or state.hold is not None:
        raise outcomes.needs_person(state, engine.context.machine.now())
    if not state.setup.own_loop:
        raise UsageError(
            f"{task_id} is run by deadreckon's own agent. Choose another id, or use client.get({task_id!r})."
        )
    if setup.has_workspace != state.setup.has_workspace:
        how = f"Pass workspace={state.setup.workspace!r}" if state.setup.has_workspace else "Leave workspace= out"
        raise UsageError(f"{task_id} cannot gain or lose a workspace. {how}, or choose another id.")
    setup = replace(setup, tools=state.setup.tools, directory=state.setup.directory)
    changes = setup != state.setup or entry.files or state.failure or state.question or state.unsettled
    if changes and state.lease is None:
        await client.command(Resume, task_id, setup=setup, files=entry.files)


async def _acquire(engine: Engine, context: Context, task: TaskLog, entry: Entry) -> int:
    state = task.state
    if state.lease is not None:
        with anyio.move_on_after(context.settings.lease_seconds * 1.2):
            await task.until(lambda state: state.lease is None)
            await _register(engine, entry)
            await task.refresh()
    acquired = ev.LeaseAcquired(state.epoch + 1, context.worker, program=True)
    if not await task.append(ACTOR, lambda s: acquired if s.lease is None and s.epoch < acquired.epoch else None):
        raise errors.TaskBusy(
            f"another run has {state.id} (worker {state.last_worker}). Let it end, or choose another id."
        )
    return acquired.epoch


@asynccontextmanager
async def running(engine: Engine, entry: Entry) -> AsyncIterator[Run]:
    engine.check_can_host("Set DEADRECKON_NATS_CREDENTIALS, or claim operations over NATS as docs/protocol.md shows.")
    await _register(engine, entry)
    async with engine.following(entry.task_id, as_worker=True) as (context, task), alongside() as workers:
        await workers.start(answer_heartbeats, context, context.worker)
        if entry.setup.has_workspace:
            await workers.start(Snapshotter(context).run)
        program = Program()
        lease = Lease(context, task, await _acquire(engine, context, task, entry), False, program)
        run = Run(lease, program, Session(lease, None, McpTools(), engine.group, anyio.Event(), lambda: False), entry)
        try:
            async with alongside() as serving:
                serving.start_soon(run.serve)
                await run.begin()
                yield run
        finally:
            await lease.release()
