"""One run of a task's own loop, under one lease: how it begins and ends. This runs on our loop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from deadreckon import errors
from deadreckon.client.engine import Engine
from deadreckon.client.program import outcomes
from deadreckon.client.program.calls import Calls
from deadreckon.client.program.entering import RunOptions, acquire, register
from deadreckon.client.program.finishing_order import FinishingOrder
from deadreckon.client.program.steps import Steps
from deadreckon.client.program.tenure import Tenure
from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import LeaseLost, Stopped
from deadreckon.projections.decide import dispatch
from deadreckon.projections.decide import program as own_loop
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Payload, shorten
from deadreckon.services.executor.lease import Fenced, Lease, answer_heartbeats
from deadreckon.services.executor.mcp_tools import McpTools
from deadreckon.services.executor.program import Program
from deadreckon.services.executor.session import Session
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.storage.jsonable import jsonable

_DRAIN_SECONDS = 10.0


class Run:
    def __init__(self, lease: Lease, program: Program, session: Session, entry: RunOptions) -> None:
        self._lease, self._program, self._entry = lease, program, entry
        self._context, self.state = lease.context, lease.state
        self._began_with = len(self.state.calls), len(self.state.steps)
        self.tenure = tenure = Tenure(lease, session, entry)
        self.calls, self.steps = Calls(tenure, lease, program, entry), Steps(tenure, lease, program, session)
        self.path, self.order = tenure.path, FinishingOrder(self.state)

    @property
    def folder(self) -> str | None:
        return str(self._lease.folder) if self._lease.folder else None

    async def begin(self) -> None:
        def recovered() -> bool:
            if self.state.question is not None:
                raise outcomes.needs_person(self.state, self._context.machine.now())
            self.tenure.check()
            return self.state.lease is not None and self.state.lease.ready and not self.state.recovery_wanted

        await self.tenure.until(recovered)
        await self.calls.offer(self._entry.tools)

    async def end(self, error: BaseException | None, answer: object) -> None:
        """A program that was interrupted, or that waits for a person, has neither finished nor failed."""
        state = self.state
        with anyio.move_on_after(_DRAIN_SECONDS):
            await self.tenure.until(lambda: not state.in_flight or not self.tenure.serving)
        if error is None:
            await self._finish(answer)
        elif isinstance(error, Exception | SystemExit) and not isinstance(error, LeaseLost):
            with suppress(errors.DeadreckonError, Fenced):
                await self._fail(error)
        with anyio.move_on_after(self._context.settings.wait if error is None else _DRAIN_SECONDS):
            await self.tenure.until(self._is_done)
        if error is None and not self.tenure.serving and not state.closed:  # the last files were not committed
            self.tenure.check()

    async def _fail(self, error: BaseException) -> None:
        """Each failed call that ended the block gives up its name, so that the next run tries it anew."""
        if self.state.answer is not None:  # it was finished, and this run has added nothing
            return
        reason, calls = shorten(errors.describe(error)), outcomes.failed_calls(error)
        await self.tenure.append(lambda _: ev.TaskFailed("program", reason, calls[0] if calls else None))
        for call in calls[1:]:
            await self._lease.append(ev.TaskFailed("program", reason, call))

    async def _finish(self, answer: object) -> None:
        state = self.state
        if state.program.left is not None:
            return
        with suppress(Stopped):
            if (missed := self.path.missed_action()) is not None:
                if self._began_with != (len(state.calls), len(state.steps)):  # else it only looked, or settled
                    await self.tenure.leave_path(f"this run ended without {missed!r}, which an earlier run recorded")
            elif own_loop.promised(state) or any(op.state == "intended" for op in self.tenure.blocked):
                await self.tenure.append(lambda state: ev.PathClosed() if state.program.path else None)
            else:
                text = await self._lease.pack(answer if isinstance(answer, str) else Payload(jsonable(answer)).text)
                await self.tenure.append(lambda state: ev.ProgramFinished(text) if state.answer is None else None)

    def _is_done(self) -> bool:
        state, now = self.state, self._context.machine.now()
        if not self.tenure.serving or dispatch.cannot_recover(state) or not state.exchange_over:
            return True
        return state.closed and dispatch.next_action(state, now, self._program.can_run) == dispatch.Idle()


@asynccontextmanager
async def running(engine: Engine, entry: RunOptions) -> AsyncIterator[Run]:
    engine.check_can_host("Set DEADRECKON_NATS_CREDENTIALS, or claim operations over NATS as docs/protocol.md shows.")
    await register(engine, entry)
    async with engine.following(entry.task_id, as_worker=True) as (context, task), background_tasks() as workers:
        await workers.start(answer_heartbeats, context, context.worker)
        if entry.workspace is not None:
            await workers.start(Snapshotter(context).run)
        program = Program()
        lease = Lease(context, task, await acquire(engine, context, task, entry), False, program)
        run = Run(lease, program, Session(lease, None, McpTools(), engine.group, anyio.Event(), lambda: False), entry)
        try:
            async with background_tasks() as serving:
                serving.start_soon(run.tenure.serve)
                await run.begin()
                yield run
        finally:
            await lease.release()
