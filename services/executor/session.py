"""The work under one lease."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from deadreckon.concurrency.backoff import Backoff
from deadreckon.errors import StoreError, Unavailable, WorkspaceGone
from deadreckon.host import markers
from deadreckon.projections.decide import advance, gate, reconciliation, status
from deadreckon.projections.decide.wants import Ending, Ready
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.runtime import process_cleanup
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Snapshot, shorten
from deadreckon.services.executor import folders
from deadreckon.services.executor.authority import load_policy
from deadreckon.services.executor.builtin.commands import Commands
from deadreckon.services.executor.builtin.files import FileTools
from deadreckon.services.executor.checking import BetweenCalls
from deadreckon.services.executor.lease import ACTOR, Fenced, Lease
from deadreckon.services.executor.mcp_tools import McpTools
from deadreckon.services.executor.operations import Operations
from deadreckon.services.executor.phases import PhaseFailed, phase
from deadreckon.services.executor.recovery import recover
from deadreckon.services.executor.side_by_side import SideBySide
from deadreckon.services.executor.toolset import Toolset

POLL_SECONDS = 0.5
LONGEST_SLEEP_SECONDS = 60.0
_LINGER_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 5.0


class Session:
    def __init__(
        self,
        lease: Lease,
        pool_tools: Sequence[str] | None,
        mcp: McpTools,
        stragglers: TaskGroup,
        draining: anyio.Event,
        is_crowded: Callable[[], bool],
        commands: type[Commands] = Commands,
    ) -> None:
        self._draining, self._is_crowded, self._commands = draining, is_crowded, commands
        self._backoff = Backoff(POLL_SECONDS, _LONGEST_PAUSE_SECONDS)
        self._lease, self._pool_tools, self._stragglers = lease, pool_tools, stragglers
        self._context, self._state, self._mcp = lease.context, lease.state, mcp
        # A program brings its tools, and its lease may need no recovery.
        self._operations = Operations(lease, Toolset({}, None, frozenset()), stragglers) if lease.program else None
        self._checks = BetweenCalls(lease.task)
        self._folder_locks = ExitStack()
        self._desk = ExitStack()
        self._files: FileTools | None = None
        self._identity: str | None = None
        self._reconciling_since: float | None = None

    async def run(self) -> None:
        try:
            # After WorkspaceGone the lease ends with no result, and the next one recovers as after a crash.
            with suppress(Fenced, WorkspaceGone):
                while await self._lease.keep() and await self._step():
                    pass
        finally:
            self._desk.close()
            self._folder_locks.close()

    async def _step(self) -> bool:
        """Do the next thing. False if the lease is no longer needed."""
        lease, seen = self._lease, self._state.chain.seq
        if (program := lease.program) is not None:
            program.nudged = False
        try:
            ready = lease.advance()
            await self._note_reconciled(ready)
            if self._state.chain.seq != seen:
                return True
            if self._draining.is_set():
                if lease.in_pool and program is None:
                    return False
                await anyio.sleep_forever()
            if self._state.ledger.unchecked and await self._make_last_check(ready):
                return True
            if not ready.has_work:
                return await self._idle(ready, seen)
            side_by_side = bool(ready.perform) and gate.company(self._state, ready.perform[0]) is not None
            async with program.working if program and not side_by_side else nullcontext():
                await self._act(ready)
            self._backoff.reset()
        except PhaseFailed as failure:
            if lease.in_pool and isinstance(failure.__cause__, StoreError):  # nobody is there to resume it
                await lease.stall("store", failure)
                await lease.task.changed(self._state.chain.seq, self._backoff.take())
                return True
            await lease.append(ev.TaskFailed(failure.phase, shorten(str(failure))))
            return not self._state.ledger.in_flight
        except Unavailable as error:
            await lease.stall("worker", error)
        if self._state.chain.seq == seen:  # the state moved under us, or a service is down
            await lease.task.changed(seen, POLL_SECONDS)
        return True

    async def _make_last_check(self, ready: Ready) -> bool:
        """Never in place of a resend, whose key may be about to expire."""
        state, operations = self._state, self._operations
        is_needed = ready.recover or ready.append or state.calls_in_flight or any(op.attempts for op in ready.perform)
        if operations is None or is_needed or advance.cannot_recover(state):
            return False
        with phase("store"):
            return await self._checks.make_one(operations.lookups, operations.offer_for)

    async def _act(self, ready: Ready) -> None:
        lease = self._lease
        if ready.recover:
            self._desk.close()
            self._claim_folder()
            tools, self._reconciling_since = await recover(
                lease, self._pool_tools, self._mcp, self._commands, self._work_meanwhile
            )
            if tools and tools.commands:
                self._desk.callback(tools.commands.close)
                await tools.commands.serve_jobs()
            self._take_up(tools)
        elif ready.perform:
            await self._before_attempt()
            with phase("store"):
                await self._attempt(ready.perform)
        elif ready.look_up and self._operations:
            with phase("store"):
                await self._operations.look_up(ready.look_up)
        elif ready.ask_model:
            with phase("model"):
                await lease.ask_agent()
        elif isinstance(ready.append, ev.ExchangeClosed):
            with suppress(PhaseFailed):  # so that a loosening by its last call is seen too
                await load_policy(lease)
            with phase("workspace"):
                await self.commit_last_files(None, ev.ExchangeClosed)
        elif ready.append:
            await lease.decide(lambda _: ready.append if lease.advance().append == ready.append else None)

    def _take_up(self, tools: Toolset | None) -> None:
        lease = self._lease
        self._operations = Operations(lease, tools, self._stragglers) if tools else None
        self._files = tools.files if tools else None
        self._identity = markers.identity(lease.folder) if lease.folder else None

    async def _work_meanwhile(self, tools: Toolset | None) -> None:
        """What `advance` allows while the files are pending. After an error it leaves the rest until they are there."""
        lease = self._lease
        self._take_up(tools)
        with suppress(PhaseFailed, Unavailable):
            while lease.is_ahead_of_files and not self._draining.is_set():
                seen, ready = self._state.chain.seq, lease.advance()
                if not ready.recover:
                    await self._act(ready)
                await lease.task.changed(seen, POLL_SECONDS)

    async def commit_last_files(self, request: Ending | None, kind: type[ev.ExchangeClosed | ev.PathClosed]) -> None:
        """Append the event that ends an exchange or a run, with the workspace as it then is."""

        def with_files(snapshot: Snapshot | None) -> ev.Body | None:
            body = self._lease.advance(request).append
            return replace(body, snapshot=snapshot) if isinstance(body, kind) else None

        self.check_files()
        await self._lease.commit(self._last_files, with_files)

    async def _last_files(self) -> Snapshot | None:
        """A step that has not ended will run again, so what it wrote is left for the next recovery to roll back."""
        return (
            None if self._state.program.steps_under_way else await self._lease.checkpoint(with_git=True, at_rest=True)
        )

    async def _attempt(self, ops: Sequence[Operation]) -> None:
        assert self._operations is not None
        is_last = self._lease.program is None and len(ops) == 1 and ops[0].state == "intended"
        if is_last or gate.company(self._state, ops[0]) is None:
            return await self._operations.attempt(ops[0])
        return await SideBySide(self._lease, self._operations, self._before_attempt, self._draining).run(ops)

    async def _before_attempt(self) -> None:
        self.check_files()
        await load_policy(self._lease)

    def _claim_folder(self) -> None:
        self._folder_locks.close()
        with phase("workspace"):
            folders.check_allowed(self._lease)
            self._lease.folder, self._folder_locks = folders.claim(self._lease)

    def check_folder(self) -> None:
        """After a step, which may rightly have removed the last file: the folder itself must be the same."""
        if self._lease.folder is not None and self._files and markers.identity(self._lease.folder) != self._identity:
            raise WorkspaceGone(str(self._lease.folder))

    def check_files(self) -> None:
        """No tool or step may see a folder that was deleted, replaced or emptied since the last commit."""
        self.check_folder()
        folder, committed = self._lease.folder, self._state.files.snapshot
        if folder is None or committed is None or self._files is None or self._state.program.steps_under_way:
            return
        ways_to_ours = sum(path.count(b"/") for path in self._files.private)
        if committed.entries > ways_to_ours and markers.is_vacant(folder, self._files.private):
            raise WorkspaceGone(str(folder))

    async def _note_reconciled(self, ready: Ready) -> None:
        """The last phase of a recovery ends when what it found open is settled, or is left to a person."""
        if self._reconciling_since is None or ready.recover:
            return
        state, now = self._state, self._context.machine.now()
        questions = [question for op in state.ledger.unsettled if (question := status.question_about(state, op, now))]
        if len(questions) == len(state.ledger.unsettled):
            seconds, self._reconciling_since = round(anyio.current_time() - self._reconciling_since, 4), None
            record = ev.PhaseRecord(
                "reconcile", seconds, *(("needs_person", shorten(questions[0])) if questions else ())
            )
            await self._lease.append(ev.PhasesRecorded(self._lease.epoch, (record,)))

    async def _idle(self, ready: Ready, seen: int) -> bool:
        state, now = self._state, self._context.machine.now()
        if advance.cannot_recover(state) and self._pool_tools is not None:
            return False
        await process_cleanup.tend_jobs(self._context, self._lease.task, ACTOR)
        timers = [at - now for at in (ready.wake_at, reconciliation.next_timer(state, now)) if at is not None]
        # A `run` keeps its lease until it has printed the result; a pool's worker only while more is about to come.
        if self._pool_tools is not None and not state.ledger.running_jobs:
            linger = 0.0 if self._is_crowded() else _LINGER_SECONDS
            if min(timers, default=linger) >= linger and not status.is_busy(state, now):
                return False
        longest = POLL_SECONDS if state.ledger.running_jobs or self._lease.in_pool else LONGEST_SLEEP_SECONDS
        if state.ledger.unchecked and (check_at := self._checks.next_at()) is not None:
            timers.append(check_at - now if check_at > now else POLL_SECONDS)
        nudge = self._lease.program.next_nudge() if self._lease.program else None
        await self._lease.task.changed(seen, min([longest, *timers]), self._concerns_us, nudge)
        return True

    def _concerns_us(self, state: Task) -> bool:
        """What a program records between its calls does not."""
        between_calls = self._lease.program is not None and not state.ledger.active and not state.leases.recovery_wanted
        return not (between_calls and self._lease.held and reconciliation.is_plain(state))
