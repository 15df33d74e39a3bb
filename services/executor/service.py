"""Takes the lease of each task that it may serve and that has work."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

import anyio
import msgspec
from anyio.abc import TaskGroup, TaskStatus

from deadreckon.bus.ports import Message, Stored
from deadreckon.bus.roster import BEAT_SECONDS, Roster, affinity
from deadreckon.bus.service import Metric, Service
from deadreckon.concurrency.groups import background_tasks, task_group
from deadreckon.host.home import host_of
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import advance, last_checks, programs, reconciliation
from deadreckon.projections.state.task import Task
from deadreckon.runtime import process_cleanup
from deadreckon.runtime.context import Context
from deadreckon.runtime.supervision import Supervisor
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import DELEGATE_TOOL, RECEIVE_TOOL
from deadreckon.schemas.work import CheckProgram, Presence
from deadreckon.services.executor import checking
from deadreckon.services.executor.builtin.commands import Commands
from deadreckon.services.executor.eviction import Evictor
from deadreckon.services.executor.lease import ACTOR, Lease, answer_heartbeats, releasing
from deadreckon.services.executor.loading import BUILT_IN, ToolFiles, load_tools, program_named
from deadreckon.services.executor.mcp_tools import McpTools
from deadreckon.services.executor.program import HostedRun, Offer, ToolRunner
from deadreckon.services.executor.session import LONGEST_SLEEP_SECONDS, Session
from deadreckon.tools.programs import Program

_HEAD_START_SECONDS = 0.15
_CHECKS_HEAD_START_SECONDS = 2.0
_SUSPECTS_PAUSE_SECONDS = 0.5
_WRITTEN_WITH_NO_LEASE = {
    kind.TYPE for kind in (ev.LeaseReleased, ev.EvidenceRecorded, ev.JobEnded, ev.WorkerEnded, ev.LookupFinished)
}


class Berth(NamedTuple):
    """What a registered program's run gets from its executor."""

    lease: Lease
    session: Session
    files: ToolFiles
    draining: anyio.Event
    is_crowded: Callable[[], bool]
    make_room: Callable[[], None]
    """The run only waits from now on, so another task may have its place."""


class RunProgram(Protocol):
    async def __call__(self, berth: Berth) -> ev.Unloaded | None: ...

    def tool_runner(self) -> ToolRunner:
        """For a program's tools, when the program itself does not run."""


def _give_back(limiter: anyio.CapacityLimiter, task: TaskLog) -> None:
    with suppress(RuntimeError):  # it has done so already
        limiter.release_on_behalf_of(task)


def place_in_line(task: Task, me: str, executors: Sequence[Presence]) -> int | None:
    """Which of a pool's executors tries first. The others follow at intervals, and the log picks one.

    None if another executor has more of the tools that the task uses.
    """
    executors = [each for each in executors if each.takes(task.program_needed)]
    # A program brings its tools along.
    known = set() if task.setup.program else task.authority.contracts.keys() - BUILT_IN - {RECEIVE_TOOL, DELEGATE_TOOL}
    awaited = {op.tool for op in task.ledger.open.values()} & known

    def fitness(executor: Presence) -> tuple[bool, bool]:
        return awaited <= set(executor.tools), known <= set(executor.tools)

    def order(worker: str) -> tuple[bool, bool, bool, bytes]:
        warm = task.setup.has_workspace and host_of(worker) == host_of(task.leases.last_worker)
        return worker == lost, not warm, worker != task.leases.last_worker, affinity(task.id, worker)

    lost = None if task.leases.released else task.leases.last_worker
    best = max(map(fitness, executors), default=None)
    line = [each.worker for each in executors if fitness(each) == best and (each.worker == me or not each.full)]
    return sorted(line, key=order).index(me) if me in line else None


class _Heading(msgspec.Struct):
    type: str
    actor: str
    request: str | None = None


def _may_free_a_task(stored: Stored) -> bool:
    """What a lease holder and its agent write concerns no other executor, which so need not fold the task."""
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        head = msgspec.json.decode(stored.data, type=_Heading)
        return head.request is not None or head.actor not in (ACTOR, "agent") or head.type in _WRITTEN_WITH_NO_LEASE
    return True


class Executor(Service):
    """Serves a pool with the given tools; or, with no pool, the log's one task with the tools that it names."""

    def __init__(
        self,
        context: Context,
        pool: str | None = None,
        tools: Sequence[str] = (),
        commands: type[Commands] = Commands,
        run_program: RunProgram | None = None,
        *,
        only_programs: bool = False,
    ) -> None:
        self._run_program, self._only_programs = run_program, only_programs
        self._files = ToolFiles(tools, None, context.machine)
        self._program_names: tuple[str, ...] = ()
        self._suspects = anyio.CapacityLimiter(1)
        self._leases = 0
        self._context, self._pool, self._commands = context, pool, commands
        self._pool_tools = tools if pool is not None else None
        self._tool_names: tuple[str, ...] = ()
        self._mcp = McpTools()
        self._roster = Roster(context.bus, self._presence)
        self._evictor = Evictor(context, pool) if pool is not None else None
        self._slots = anyio.CapacityLimiter(context.settings.concurrency)
        self._queued = 0
        self.draining = anyio.Event()
        """Once set, what is in flight is seen to its end and nothing new begins."""

    def _presence(self) -> Presence:
        load = self._slots.available_tokens < 1, self._queued, self.draining.is_set()
        served = self._program_names, self._only_programs
        return Presence(self._context.worker, "executor", self._pool, self._tool_names, *load, None, *served)

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        try:
            await self._serve(task_status)
        finally:
            if self._mcp.in_use:
                with anyio.CancelScope(shield=True):
                    await self._context.machine.in_thread(self._mcp.close)

    def _load_pool_tools(self) -> None:
        tools = self._mcp.added_to(load_tools(self._pool_tools or (), None), self._context.settings.mcp)
        self._tool_names = tuple(tools)
        if self._run_program is not None:
            self._program_names = tuple(name for name, each in tools.items() if isinstance(each, Program))

    async def _check_program(self, request: CheckProgram, _: Message) -> None:
        program = program_named(request.program, await self._files.tools())
        await self._context.machine.in_thread(partial(program.checked, msgspec.json.decode(request.args)))

    async def _serve(self, task_status: TaskStatus[None]) -> None:
        context = self._context
        async with task_group() as group:
            await group.start(answer_heartbeats, context, context.worker)
            if self._evictor is None:
                task_status.started()
                await Supervisor(context.log, partial(self._attend, group)).run()
                return
            await context.machine.in_thread(self._load_pool_tools)
            if self._program_names:
                await self._files.tools()
                await group.start(context.server("executor", [], CheckProgram, self._check_program).serve)
            await group.start(answer_heartbeats, context, context.home.host)
            group.start_soon(self._evictor.run)
            async with self._roster.attending():
                task_status.started()
                await Supervisor(
                    context.log, partial(self._attend, group), wakes=_may_free_a_task, clears=context.home
                ).run()

    async def drain(self) -> None:
        self.draining.set()
        await self._roster.announce()
        while self._leases:
            await anyio.sleep(0.02)

    def describe(self) -> dict[str, str]:
        terms, leases = self._context.settings.sandbox_terms, self._slots.borrowed_tokens
        return {
            "pool": self._pool or "",
            "tools": ",".join(self._tool_names),
            "programs": ",".join(self._program_names),
            "sandbox": "off" if terms is None else "sealed" if terms.sealed else "on",
            "load": f"{leases}/{self._slots.total_tokens}" + (" draining" if self.draining.is_set() else ""),
        }

    async def measure(self) -> list[Metric]:
        evicted = self._evictor.evicted if self._evictor else 0
        return [
            Metric("leases", "gauge", "Tasks that this executor holds", self._leases),
            Metric("lease_limit", "gauge", "Tasks that it may hold", self._slots.total_tokens),
            Metric("queued_tasks", "gauge", "Tasks that wait for it to have room", self._queued),
            Metric("workspaces_evicted", "counter", "Idle workspaces that it removed", evicted),
        ]

    async def _attend(self, stragglers: TaskGroup, task: TaskLog) -> float | None:
        context, state = self._context, task.state
        while state.readable and self._may_take(state):
            seen = state.chain.seq
            await task.append(ACTOR, partial(releasing, context))  # one that an error left behind
            if self._has_work(state):
                await self._take(task, stragglers)
                continue
            if state.leases.current is not None:
                return None
            with suppress(OSError):
                await process_cleanup.reap_dead_workers(context, task, ACTOR)
                await process_cleanup.tend_jobs(context, task, ACTOR)
            now = context.machine.now()
            if not (ready := advance.pending_work(state, now)).has_work:
                # The reconciler's clock may be ahead of ours, so its order may not be due here yet.
                ordered = any(op.order in ("resend", "lookup") for op, _ in reconciliation.steps(state, now))
                until = ready.wake_at or (reconciliation.next_timer(state, now) if ordered else None)
                if self._pool is not None and state.ledger.unchecked:
                    until = min(filter(None, (until, await self._check(task, stragglers))), default=None)
                    now = context.machine.now()
                if until is None or until - now > LONGEST_SLEEP_SECONDS:
                    return until
                await task.changed(seen, until - now)
        return None

    async def _check(self, task: TaskLog, stragglers: TaskGroup) -> float | None:
        """Makes its last checks, unless an executor that is before us in line does. When to come back."""
        context, state = self._context, task.state
        if (at := last_checks.next_at(state)) is None:
            return None
        place = place_in_line(state, context.worker, self._roster.members("executor", self._pool))
        if place is None:
            return max(at, context.machine.now()) + LONGEST_SLEEP_SECONDS
        if context.machine.now() < at + place * _CHECKS_HEAD_START_SECONDS:
            return at + place * _CHECKS_HEAD_START_SECONDS
        tools = await self._files.tools()
        tools = await context.machine.in_thread(partial(self._mcp.added_to, tools, context.settings.mcp))
        caller = self._run_program.tool_runner() if self._run_program and state.setup.program else None
        offers = {name: Offer(tool, caller) for name, tool in tools.items()}
        return await checking.make_due(context, task, lambda op: offers.get(op.tool), stragglers, self._commands)

    def _may_take(self, state: Task) -> bool:
        if state.setup.pool != self._pool or self.draining.is_set():
            return False
        return self._pool is None or self._presence().takes(state.program_needed)

    def _has_work(self, state: Task) -> bool:
        return advance.needs_worker(state, self._context.machine.now()) and self._may_take(state)

    async def _take(self, task: TaskLog, stragglers: TaskGroup) -> None:
        if self._pool is not None and not await self._our_turn(task):
            return
        try:
            if programs.is_suspect(task.state) and not await self._wait_apart(task):
                return
            if not await self._wait_for_room(task, self._slots):
                return
            if self._slots.available_tokens < 1:
                await self._roster.announce()
            epoch = task.state.leases.epoch + 1

            def acquire(state: Task) -> ev.LeaseAcquired | None:
                is_free = self._has_work(state) and state.leases.epoch < epoch
                return programs.acquisition(state, epoch, self._context.worker) if is_free else None

            if await task.append(ACTOR, acquire):
                await self._hold(task, epoch, stragglers)
        finally:
            _give_back(self._slots, task)
            _give_back(self._suspects, task)

    async def _our_turn(self, task: TaskLog) -> bool:
        place = place_in_line(task.state, self._context.worker, self._roster.members("executor", self._pool))
        if place != 0:
            epoch = task.state.leases.epoch
            with anyio.move_on_after(BEAT_SECONDS if place is None else place * _HEAD_START_SECONDS):
                await task.until(lambda state: state.leases.epoch != epoch or not self._has_work(state))
                return False
        return place is not None

    async def _wait_apart(self, task: TaskLog) -> bool:
        """Suspects let the others go first, and then take turns, so that the next death shows which is the cause."""
        with anyio.move_on_after(_SUSPECTS_PAUSE_SECONDS * (task.state.program.deaths - 1)):
            await task.until(lambda state: not (programs.is_suspect(state) and self._has_work(state)))
            return False
        return await self._wait_for_room(task, self._suspects)

    async def _wait_for_room(self, task: TaskLog, places: anyio.CapacityLimiter) -> bool:
        """First come, first served. False if another executor takes the task meanwhile."""
        with suppress(anyio.WouldBlock):
            places.acquire_on_behalf_of_nowait(task)
            return True
        got_room, self._queued = False, self._queued + 1
        try:
            async with background_tasks() as race:

                async def leave_when_taken() -> None:
                    await task.until(lambda state: not self._has_work(state))
                    race.cancel_scope.cancel()

                race.start_soon(leave_when_taken)
                await places.acquire_on_behalf_of(task)
                got_room = True
        finally:
            self._queued -= 1
        return got_room

    async def _hold(self, task: TaskLog, epoch: int, stragglers: TaskGroup) -> None:
        setup, unloaded = task.state.setup, None
        lease = Lease(self._context, task, epoch, self._pool is not None, HostedRun() if setup.program else None)
        pool_tools = None if setup.program else self._pool_tools
        session = Session(lease, pool_tools, self._mcp, stragglers, self.draining, self._is_crowded, self._commands)
        self._leases += 1
        try:
            if setup.program is None:
                await session.run()
            else:
                unloaded = await self._hold_program(lease, session)
        finally:
            await lease.release(unloaded)
            self._leases -= 1

    def _is_crowded(self) -> bool:
        return self._queued > 0

    async def _hold_program(self, lease: Lease, session: Session) -> ev.Unloaded | None:
        assert self._run_program is not None
        task, setup = lease.task, lease.state.setup
        files = self._files if lease.in_pool else ToolFiles(setup.tools, setup.directory, self._context.machine)

        async def clear_suspicion() -> None:
            await task.until(lambda state: not programs.is_suspect(state))
            _give_back(self._suspects, task)

        async with background_tasks() as group:
            if programs.is_suspect(task.state):
                group.start_soon(clear_suspicion)
            make_room = partial(_give_back, self._slots, task)
            return await self._run_program(Berth(lease, session, files, self.draining, self._is_crowded, make_room))
        raise AssertionError
