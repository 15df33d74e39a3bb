"""One executor's hold on one task."""

import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio
import msgspec
from anyio.abc import TaskStatus

from deadreckon.bus import rpc
from deadreckon.errors import Damaged, Denied
from deadreckon.log.task_log import Decide, TaskLog
from deadreckon.projections.decide.advance import advance, is_dormant
from deadreckon.projections.decide.attempts import Outcome
from deadreckon.projections.decide.wants import Ready, Request, Wants
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.runtime import ancestry
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Mode, Payload, Sandbox, Snapshot, shorten
from deadreckon.schemas.work import Checkpoint, Place, Taken, TakeTurn
from deadreckon.services.executor.program import HostedRun
from deadreckon.storage.repository import Repository

T = TypeVar("T")

ACTOR = "executor"
_RELEASE_SECONDS = 2.0
# By then the reconciler has our answer to its pings, and does not end the lease again.
_HEARD_AGAIN_SECONDS = 0.5


def releasing(context: Context, state: Task, unloaded: ev.Unloaded | None = None) -> ev.LeaseReleased | None:
    if state.leases.current is None or state.leases.current.worker != context.worker or not state.readable:
        return None
    dormant = is_dormant(state, context.machine.now(), unloaded)
    return ev.LeaseReleased(state.leases.epoch, dormant, unloaded, state.family.is_in_tree)


async def answer_heartbeats(context: Context, name: str, *, task_status: TaskStatus[None]) -> None:
    """A question to the host names a worker, whose lock we can see."""
    async with context.bus.subscribe(subjects.heartbeat(name)) as pings:
        task_status.started()
        async for ping in pings:
            is_dead = bool(ping.data) and context.home.is_dead(ping.data.decode(errors="replace"))
            await rpc.answer(context.bus, ping, b"dead" if is_dead else b"")


class Fenced(Exception):
    """The lease is no longer ours, or the log no longer says enough to act on."""


@dataclass
class Lease:
    context: Context
    task: TaskLog
    epoch: int
    in_pool: bool
    program: HostedRun | None = None
    folder: Path | None = None
    """Set by each recovery."""
    scanned_ns: int = 0
    """When the last checkpoint began, by the clock that file times come from."""

    def __post_init__(self) -> None:
        # Services in our own process come first.
        self._calls = replace(self.context.calls, familiar=dict.fromkeys(("agent", "snapshotter"), self.context.worker))
        # Calls side by side, and a push, commit at the same time. An older snapshot must not follow a newer.
        self._committing = anyio.Lock(fast_acquire=True)

    @property
    def state(self) -> Task:
        return self.task.state

    @property
    def held(self) -> bool:
        return self.state.holds(self.epoch) and self.state.readable

    @property
    def is_ahead_of_files(self) -> bool:
        current = self.state.leases.current
        return self.held and current is not None and current.pending is not None

    @property
    def lapsed(self) -> bool:
        """A program was only silent, as when a step holds the GIL, and nobody has taken over."""
        return self.program is not None and self.state.may_regain(self.epoch) and self.state.readable

    async def keep(self) -> bool:
        """Whether it is held, after taking back one that has lapsed."""
        if self.lapsed:
            await anyio.sleep(_HEARD_AGAIN_SECONDS)
            await self.task.append(ACTOR, lambda _: ev.LeaseRegained(self.epoch) if self.lapsed else None)
        return self.held or (self.lapsed and await self.keep())

    def advance(self, request: Request | None = None) -> Ready:
        return advance(self.state, Wants(request, self.program), self.context.machine.now())

    @property
    def has_access(self) -> bool:
        """Without it a lease only runs lookups and revokes, and leaves the workspace and the store alone."""
        return self.state.leases.withdrawal is None or self.state.leases.withdrawal.epoch == self.epoch

    @property
    def sandbox(self) -> Sandbox | None:
        """In a pool whose workers have one, a task can give up what they allow but not add to it."""
        asked, own = self.state.setup.sandbox, self.context.settings.sandbox_terms
        if own is None or not self.in_pool:
            return asked
        if asked is None:
            return own
        shared = tuple(path for path in asked.shared if path in own.shared)
        return Sandbox(own.network and asked.network, shared, own.readable, own.environment)

    @property
    def has_gateway(self) -> bool:
        """In a pool it is off only if the worker has it off too."""
        return self.state.setup.gateway or (self.in_pool and self.context.settings.gateway)

    @property
    def spool(self) -> Path:
        return self.context.home.spool(self.state.id)

    async def release(self, unloaded: ev.Unloaded | None = None) -> None:
        with anyio.move_on_after(_RELEASE_SECONDS, shield=True):
            await self.task.append(ACTOR, partial(releasing, self.context, unloaded=unloaded))

    async def decide(self, decide: Decide) -> Event | None:
        """FENCED: the lease is checked against the very state that the append is guarded on."""

        def fenced(state: Task) -> ev.Body | None:
            if not self.held:
                raise Fenced
            return decide(state)

        while True:
            try:
                return await self.task.append(ACTOR, fenced)
            except Fenced:
                if not await self.keep():
                    raise

    async def append(self, body: ev.Body) -> None:
        await self.decide(lambda _: body)

    async def stall(self, phase: ev.Phase, error: Exception) -> None:
        await self.decide(lambda state: None if state.leases.stall else ev.TaskStalled(phase, shorten(str(error))))

    @property
    def mode(self) -> Mode:
        # Git obeys the workspace's own configuration, so running it there would let a command out of the sandbox.
        return "enabled" if self.sandbox else self.state.setup.snapshots or self.context.settings.snapshots

    @property
    def place(self) -> Place:
        state, setup = self.state, self.state.setup
        terms = setup.exclude, setup.cachedir_tag, self.mode, state.files.generation, tuple(state.files.retired)
        return Place(state.id, str(self.folder), self.epoch, *terms, not state.files.snapshots)

    async def ask_snapshotter(self, request: object, result: Any) -> Any:
        try:
            if await self.keep():
                scope = self.context.home.host if self.in_pool else self.context.worker
                return await self._calls.call("snapshotter", scope, request, result)
        except Denied:
            await self.task.refresh()
            if self.lapsed:
                return await self.ask_snapshotter(request, result)
            if self.held:
                raise
        raise Fenced

    async def is_past_tree_limit(self) -> bool:
        """Before a turn. If so, the task has failed."""
        if self.state.family.lineage is None:
            return False
        if (failure := await ancestry.limit_above(self.context.log, self.state, ACTOR)) is not None:
            await self.decide(lambda state: None if state.life.is_over else failure)
        return failure is not None

    async def ask_agent(self) -> None:
        state = self.state
        if await self.is_past_tree_limit():
            return
        scope = subjects.pool_scope(state.setup.pool) if self.in_pool and state.setup.pool else self.context.worker
        await self._calls.call("agent", scope, TakeTurn(state.id, state.memory.turns + 1, state.chain.seq), type(None))

    async def _with_store(self, call: Callable[[], Awaitable[T]]) -> T:
        """Control refuses a lease that has lapsed, which can be taken back."""
        while True:
            try:
                return await call()
            except Denied:
                await self.task.refresh()
                if not (self.lapsed and await self.keep()):
                    raise

    async def pack(self, value: object, limit: int = limits.INLINE_BYTES) -> Payload:
        if not self.has_access:
            return self.context.excerpt(value, limit)
        return await self._with_store(partial(self.context.pack, self.state.id, value, limit))

    async def with_repository(self, function: Callable[[Repository], T]) -> T:
        return await self._with_store(partial(self.context.with_repository, self.state.id, "values", function))

    async def unpack(self, payload: Payload) -> Any:
        return await self._with_store(partial(self.context.unpack, self.state.id, payload))

    async def checkpoint(
        self, *, adopt: bool = False, with_git: bool = False, at_rest: bool = False
    ) -> Snapshot | None:
        if self.folder is None:
            return None
        parent, git = self.state.files.snapshot, self.state.files.git
        with_git = with_git and self.sandbox is None and (parent is None or parent.git is None)
        request = Checkpoint(self.place, adopt, with_git, git[1] if git else None, at_rest)
        self.scanned_ns, began = time.time_ns(), anyio.current_time()
        taken: Taken = await self.ask_snapshotter(request, Taken)
        seconds = round(anyio.current_time() - began, 4)
        if (problem := taken.shadow_problem) is not None:
            await self.append(ev.CheckpointFailed(problem.code, shorten(problem.message), blocking=False))
        return msgspec.structs.replace(taken.snapshot, seconds=seconds)

    async def commit(
        self, take: Callable[[], Awaitable[Snapshot | None]], record: Callable[[Snapshot | None], ev.Body | None]
    ) -> bool:
        """ONE-COMMIT: the snapshot is durable first, so a crash between leaves only an orphan pack.

        If a clean-up began meanwhile the snapshot may rely on what that removes, and is taken again.
        False if there was nothing to record.
        """
        # Only reads end during the first snapshot, and they need not wait for it.
        async with nullcontext() if self.folder is None or self.state.files.snapshot is None else self._committing:
            return await self._commit(take, record)

    async def _commit(
        self, take: Callable[[], Awaitable[Snapshot | None]], record: Callable[[Snapshot | None], ev.Body | None]
    ) -> bool:
        while True:
            snapshot = await take()

            def outdated(state: Task, snapshot: Snapshot | None = snapshot) -> bool:
                return snapshot is not None and snapshot.generation != state.files.generation

            if await self.decide(lambda state: None if outdated(state) else record(snapshot)):  # noqa: B023
                return True
            if not outdated(self.state):
                return False


async def keep_as_evidence(lease: Lease, op: Operation, attempt: int, outcome: Outcome) -> None:
    """Needs neither the lease nor the store."""
    if not outcome.over or op.starts_child:  # a child is started only by the commit itself
        return
    evidence = ev.EvidenceRecorded(op.id, attempt, outcome.kind, lease.context.excerpt(outcome.value))

    def is_known(state: Task) -> bool:
        """After a loss the id may be another operation's, and the number that of another attempt."""
        same = state.ledger.operations.get(op.id)
        attempts = same.attempts[attempt - 1 : attempt] if same and same.key == op.key else []
        return any(each.epoch == lease.epoch for each in attempts)

    async def is_stored(task: TaskLog) -> bool:
        with suppress(Damaged):  # events were lost just now, and `is_known` looks at what is left
            return bool(await task.append(ACTOR, lambda s: evidence if s.readable and is_known(s) else None))
        return False

    async with lease.context.log.open(lease.state.id, must_exist=False, fresh=False) as task:
        while not await is_stored(task):
            await task.until(lambda state: state.readable or state.life.erasure is not None)
            if task.state.life.erasure is not None or not is_known(task.state):
                return
