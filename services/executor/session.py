"""The work under one lease."""

from collections.abc import Sequence
from contextlib import suppress

from anyio.abc import TaskGroup

from deadreckon.errors import Unavailable, WorkspaceError, WorkspaceGone
from deadreckon.host.locks import Lock
from deadreckon.projections import dispatch, reconciliation, status
from deadreckon.projections.ledger import Operation
from deadreckon.projections.task import Task
from deadreckon.runtime import leftovers
from deadreckon.runtime.groups import task_group
from deadreckon.schemas import events as ev
from deadreckon.schemas import subjects
from deadreckon.schemas.values import Snapshot, shorten
from deadreckon.schemas.work import TakeTurn
from deadreckon.services.executor.lease import ACTOR, Fenced, Lease
from deadreckon.services.executor.operations import Operations
from deadreckon.services.executor.recovery import PhaseFailed, load_policy, phase, recover

POLL_SECONDS = 0.5
LONGEST_SLEEP_SECONDS = 60.0
_LINGER_SECONDS = 30.0


class Session:
    def __init__(self, lease: Lease, pool_tools: Sequence[str] | None, stragglers: TaskGroup) -> None:
        self._lease, self._pool_tools, self._stragglers = lease, pool_tools, stragglers
        self._context, self._state = lease.context, lease.state
        self._operations: Operations | None = None
        self._folder_lock: Lock | None = None

    async def run(self) -> None:
        try:
            # After WorkspaceGone the lease ends with no result, and the next one recovers as after a crash.
            with suppress(Fenced, WorkspaceGone):
                while self._lease.held and await self._step():
                    pass
        finally:
            if self._folder_lock is not None:
                self._folder_lock.release()

    async def _step(self) -> bool:
        """Do the next thing. False if the lease is no longer needed."""
        lease, seen = self._lease, self._state.seq
        try:
            action = dispatch.next_action(self._state, self._context.machine.now())
            if isinstance(action, dispatch.Idle):
                return await self._idle(action, seen)
            await self._act(action)
        except PhaseFailed as failure:
            await lease.append(ev.TaskFailed(failure.phase, shorten(str(failure))))
            return not self._state.in_flight
        except Unavailable as error:
            await lease.stall("worker", error)
        if self._state.seq == seen:  # the state moved under us, or a service is down
            await lease.task.changed(seen, POLL_SECONDS)
        return True

    async def _act(self, action: dispatch.Action) -> None:
        lease, state = self._lease, self._state
        match action:
            case dispatch.Recover():
                self._claim_folder()
                tools = await recover(lease, self._pool_tools)
                self._operations = Operations(lease, tools, self._stragglers) if tools else None
            case dispatch.Dispatch(ops=ops):
                await load_policy(lease, in_pool=self._pool_tools is not None)
                with phase("store"):
                    await self._attempt(ops)
            case dispatch.RunLookup(op=op) if self._operations:
                with phase("store"):
                    await self._operations.look_up(op)
            case dispatch.CarryDoubt(op=op):
                await lease.decide(lambda _: ev.DoubtCarried(op.id) if op.state == "unknown" else None)
            case dispatch.AskModel():
                pool = state.setup.pool if self._pool_tools is not None else None
                scope = subjects.pool_scope(pool) if pool else self._context.worker
                with phase("model"):
                    await self._context.calls.call(
                        "agent", scope, TakeTurn(state.id, state.turns + 1, state.seq), type(None)
                    )
            case dispatch.Close():
                with phase("workspace"):
                    snapshot = await lease.checkpoint()
                await lease.decide(lambda state: self._closing(state, snapshot))

    async def _attempt(self, ops: Sequence[Operation]) -> None:
        assert self._operations is not None
        errors: list[Exception] = []

        async def attempt(operations: Operations, op: Operation) -> None:
            try:
                await operations.attempt(op)
            except Exception as error:  # its neighbours are claimed, and must be seen to their end
                errors.append(error)

        async with task_group() as group:
            for op in ops:
                group.start_soon(attempt, self._operations, op)
        if errors:
            raise errors[0]

    def _closing(self, state: Task, snapshot: Snapshot | None) -> ev.ExchangeClosed | None:
        due = isinstance(dispatch.next_action(state, self._context.machine.now()), dispatch.Close)
        return ev.ExchangeClosed(status.ending(state).status, snapshot) if due else None

    def _claim_folder(self) -> None:
        """One live task a folder."""
        if self._folder_lock is not None:
            self._folder_lock.release()
        if (folder := self._lease.folder) is None:
            return
        home = self._context.home
        lock = self._folder_lock = home.lock(f"folders/{home.folder_key(folder)}")
        with phase("workspace"):
            if lock.acquire():
                lock.path.write_text(self._state.id)
            elif (holder := lock.path.read_text()) != self._state.id:  # else a fenced worker of this very task
                raise WorkspaceError(
                    f"the task {holder} is working in {folder}. Let it finish, or use --from to work on a copy."
                )

    async def _idle(self, idle: dispatch.Idle, seen: int) -> bool:
        state, now = self._state, self._context.machine.now()
        if dispatch.cannot_recover(state) and self._pool_tools is not None:
            return False
        await leftovers.tend_jobs(self._context, self._lease.task, ACTOR)
        timers = [at - now for at in (idle.until, reconciliation.next_timer(state, now)) if at is not None]
        # A `run` keeps its lease until it has printed the result; a pool's worker only while more is about to come.
        soon = min(timers, default=_LINGER_SECONDS) < _LINGER_SECONDS or status.is_busy(state, now)
        if self._pool_tools is not None and not soon and not state.running_jobs:
            return False
        longest = POLL_SECONDS if state.running_jobs else LONGEST_SLEEP_SECONDS
        await self._lease.task.changed(seen, min(longest, idle.until - now if idle.until else longest))
        return True
