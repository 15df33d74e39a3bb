"""One run of a task's own loop, under one lease: how it begins and ends. This runs on our loop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from deadreckon import errors
from deadreckon.client.engine import Engine
from deadreckon.client.program import outcomes
from deadreckon.client.program.branches import Branches
from deadreckon.client.program.calls import Calls
from deadreckon.client.program.entering import RunOptions, acquire, register
from deadreckon.client.program.finishing_order import FinishingOrder
from deadreckon.client.program.steps import Steps
from deadreckon.client.program.tenure import Tenure
from deadreckon.client.program.waits import Waits
from deadreckon.client.workers import ChildWorkers, check_can_host
from deadreckon.concurrency.groups import background_tasks
from deadreckon.projections.decide import advance
from deadreckon.projections.decide.wants import NOTHING, Ending
from deadreckon.projections.state.family import Child
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Payload, shorten
from deadreckon.services.executor.lease import Fenced, Lease, answer_heartbeats
from deadreckon.services.executor.mcp_tools import McpTools
from deadreckon.services.executor.program import HostedRun
from deadreckon.services.executor.session import Session
from deadreckon.services.snapshotter.service import Snapshotter
from deadreckon.storage.jsonable import jsonable

_DRAIN_SECONDS = 10.0
_NAMES_AN_EVENT = 400


class Run:
    def __init__(self, lease: Lease, program: HostedRun, session: Session, entry: RunOptions) -> None:
        self.lease, self.program, self._session, self._entry = lease, program, session, entry
        self._context, self.state = lease.context, lease.state
        self._began_with = len(self.state.program.calls), len(self.state.program.steps)
        self.tenure = tenure = Tenure(lease, session, entry)
        self.calls, self.steps = Calls(tenure, lease, program, entry), Steps(tenure, lease, program, session)
        self.path, self.order = tenure.path, FinishingOrder(self.state)
        self.waits, self.branches = Waits(tenure, lease), Branches()
        self.path.is_unloading = lambda: self.branches.closed

    async def begin(self) -> None:
        def recovered() -> bool:
            if self.state.files.question is not None:
                raise outcomes.needs_person(self.state, self._context.machine.now())
            self.tenure.check()
            leases = self.state.leases
            return leases.current is not None and leases.current.ready and not leases.recovery_wanted

        await self.tenure.until(recovered)
        await self.calls.offer(self._entry.tools)

    async def conclude(self, error: BaseException | None, answer: object, *, leave_open: bool = False) -> None:
        """A program that was interrupted, or that waits for a person, has neither finished nor failed."""
        with anyio.move_on_after(_DRAIN_SECONDS):
            await self.tenure.until(lambda: not self.state.ledger.in_flight or not self.tenure.serving)
        if error is None:
            await self._finish(answer, leave_open)
        elif isinstance(error, Exception | SystemExit) and not isinstance(error, errors.LeaseLost):
            with suppress(errors.DeadreckonError, Fenced):
                await self._fail(error)

    async def end(self, error: BaseException | None, answer: object, *, leave_open: bool = False) -> None:
        """For a block, which also sees the task's last lookups and its children to their end."""
        state = self.state
        await self.conclude(error, answer, leave_open=leave_open)
        if error is None and not leave_open:
            await self.tenure.until(lambda: not (self.tenure.serving and self._has_child_at_work()))
        with anyio.move_on_after(self._context.settings.wait if error is None else _DRAIN_SECONDS):
            await self.tenure.until(self._is_done)
        if error is None and not leave_open and not self.tenure.serving and not state.life.is_closed:
            self.tenure.check()  # the last files were not committed

    def hosts(self, child: Child) -> bool:
        """A block's child is found only once this run has come to it."""
        return self.path.is_reached(self.state.ledger.operations[child.op])

    def _has_child_at_work(self) -> bool:
        children = filter(self.hosts, self.state.family.unfinished.values())
        return any(child.status in ("running", "waiting") for child in children)

    async def _fail(self, error: BaseException) -> None:
        """Each failed call that ended the block gives up its name, so that the next run tries it anew."""
        reason, calls = shorten(errors.describe(error)), outcomes.failed_calls(error)
        self.tenure.check()
        first, *rest = [calls[start : start + _NAMES_AN_EVENT] for start in range(0, len(calls) or 1, _NAMES_AN_EVENT)]
        await self.tenure.ask(Ending(error=ev.TaskFailed("program", reason, next(iter(first), None), tuple(first[1:]))))
        for names in rest if self.state.life.failure else ():
            await self.lease.append(ev.TaskFailed("program", reason, None, tuple(names)))

    async def _finish(self, answer: object, leave_open: bool) -> None:
        state = self.state
        if state.program.left is not None:
            return
        with suppress(errors.Stopped):
            if (missed := self.path.missed_action()) is not None:
                ends_with = len(state.program.calls), len(state.program.steps)
                if ends_with != self._began_with or state.setup.program:  # else it only looked, or settled
                    await self.tenure.leave_path(f"this run ended without {missed!r}, which an earlier run recorded")
                return
            self.tenure.check()
            blocked = any(op.state == "intended" for op in self.tenure.blocked)
            if leave_open:
                await self._leave_open(Ending(has_blocked_call=blocked))
            else:
                is_plain = isinstance(answer, str) or state.setup.program is not None
                packed = await self.lease.pack(answer if is_plain else Payload(jsonable(answer)).text)
                await self.tenure.ask(Ending(packed, has_blocked_call=blocked))

    async def _leave_open(self, ending: Ending) -> None:
        try:
            async with self.program.working:
                await self._session.commit_last_files(ending, ev.PathClosed)
        except (Fenced, errors.WorkspaceGone):
            raise self.tenure.lost() from None

    def _is_done(self) -> bool:
        if not self.tenure.serving or advance.cannot_recover(self.state) or not self.state.life.is_over:
            return True
        return (self.state.life.is_closed or bool(self.state.family.unfinished)) and self.lease.advance() == NOTHING


@asynccontextmanager
async def running(engine: Engine, entry: RunOptions) -> AsyncIterator[Run]:
    check_can_host(engine.settings, "Set DEADRECKON_NATS_CREDENTIALS, or claim over NATS: docs/reference/protocol.md.")
    await register(engine, entry)
    async with engine.following(entry.task_id, as_worker=True) as (context, task), background_tasks() as workers:
        await workers.start(answer_heartbeats, context, context.worker)
        if entry.workspace is not None:
            await workers.start(Snapshotter(context).run)
        program = HostedRun()
        lease = Lease(context, task, await acquire(engine, context, task, entry), False, program)
        run = Run(lease, program, Session(lease, None, McpTools(), engine.group, anyio.Event(), lambda: False), entry)
        try:
            async with background_tasks() as serving:
                serving.start_soon(run.tenure.serve)
                serving.start_soon(ChildWorkers(context, task, engine.programs, run.hosts).run)
                await run.begin()
                yield run
        finally:
            await lease.release()
            engine.checker.take(task.state, program.offer_for)
