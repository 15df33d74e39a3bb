"""One run of a registered program, under an executor's lease: from its top, until it ends or only waits."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import anyio
from anyio.abc import TaskGroup

from deadreckon import errors
from deadreckon.client.bridge import Held, InProgram
from deadreckon.client.program.branches import Unloading
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.execution import Execution
from deadreckon.client.program.run import Run
from deadreckon.concurrency.groups import background_tasks
from deadreckon.concurrency.waiting import awaited
from deadreckon.projections.decide import advance, reconciliation, status, waits
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Payload, as_time, shorten
from deadreckon.services.executor.lease import Fenced
from deadreckon.services.executor.loading import program_named
from deadreckon.services.executor.program import Offer
from deadreckon.services.executor.service import Berth
from deadreckon.tools.definition import Tool
from deadreckon.tools.programs import agent

logger = logging.getLogger(__name__)

# A reply often comes at once, and a run that is still loaded need not start from its top.
_LINGER_SECONDS = 1.0
# For a run that waits for a person, and of which we cannot tell whether it does anything else.
_LONG_LINGER_SECONDS = 10.0
# The last lookups may need tools that only this run has.
_NEAR_SECONDS = 30.0
_RETRY_SECONDS = 5.0
_UNWIND_SECONDS = 2.0
_TICK_SECONDS = 0.05


class ServedRun:
    def __init__(self, berth: Berth, loop: Callable[[], asyncio.AbstractEventLoop]) -> None:
        self._berth, self._lease, self._state, self._loop = berth, berth.lease, berth.lease.state, loop
        self._now = self._lease.context.machine.now
        self._entry = RunOptions(self._state.id, None, "", wait_for_person=math.inf, typed=True)
        assert self._lease.program is not None
        self._run = Run(self._lease, self._lease.program, berth.session, self._entry)

    async def serve(self) -> ev.Unloaded | None:
        """None if the task is still due, as for the next worker."""
        unloaded = None
        async with background_tasks() as group:
            group.start_soon(self._run.tenure.serve)
            try:
                unloaded = await self._serve(group)
            except (errors.LeaseLost, Fenced):
                pass
            except (errors.Unavailable, errors.StoreError) as error:
                logger.warning("%s: %s; it will run again", self._state.id, error)
                unloaded = ev.Unloaded(self._state.chain.n, until=as_time(self._now() + _RETRY_SECONDS))
        return unloaded

    @property
    def _must_leave(self) -> bool:
        return not self._run.tenure.has_task or self._berth.draining.is_set()

    def _is_recovered(self) -> bool:
        lease = self._state.leases.current
        return lease is not None and lease.ready and not self._state.leases.recovery_wanted

    async def _serve(self, group: TaskGroup) -> ev.Unloaded | None:
        state, run = self._state, self._run
        await run.tenure.until(lambda: self._must_leave or advance.cannot_recover(state) or self._is_recovered())
        if self._must_leave or advance.cannot_recover(state):
            return None
        try:
            tools = await self._berth.files.tools()
            program = program_named(state.setup.program or "", tools)
            arguments = program.checked((state.program.args or Payload({})).value)
        except (errors.ToolError, errors.UsageError) as error:
            failure = ev.TaskFailed("program", shorten(str(error)))
            await self._lease.decide(lambda _: None if state.life.is_over else failure)
            return await self._tidy_up()
        loop = self._loop() if inspect.iscoroutinefunction(program.body) else None
        await self._offer(tools, loop)
        if state.life.is_over:
            return await self._tidy_up()
        execution, held = Execution(run, program, loop), Held(lambda: nullcontext(run), Unloading(), group)
        last_stop = state.family.stop
        try:
            await awaited(held.entered)
            execution.start(held, self._entry, arguments, group)
            unloaded = await self._watch(execution)
            # How it ended may be the work of a stop, even one that has been taken back since.
            has_ended = execution.is_over and not run.branches.closed and state.family.stop == last_stop
        finally:
            run.branches.closed = True
            execution.cancel()
            held.leave()
        if not has_ended:
            await self._let_unwind(execution)
            return await self._tidy_up() if state.life.is_over else unloaded
        await self._conclude(execution)
        return await self._tidy_up()

    async def _offer(self, tools: dict[str, Tool[..., Any]], loop: asyncio.AbstractEventLoop | None) -> None:
        """So that what is open can be settled or undone, whether or not this run comes to it."""
        ledger, hosted = self._state.ledger, self._run.program
        hosted.servable = tools.keys()
        needed = ledger.tools_needed
        found = ({agent.name: agent} | tools).items()
        await self._run.calls.offer([Offer(tool, InProgram(None, loop)) for name, tool in found if name in needed])

    def _is_quiet(self) -> bool:
        """Whether neither we nor the reconciler has anything to do for its ledger."""
        is_busy = self._state.calls_in_flight or self._lease.advance().has_work
        return not is_busy and reconciliation.decide(self._state, self._now()) is None

    def _unloaded(self, seen: int, names: tuple[str, ...] = ()) -> ev.Unloaded:
        timers = [self._lease.advance().wake_at, reconciliation.next_timer(self._state, self._now())]
        until = min((at for at in timers if at is not None), default=None)
        return ev.Unloaded(seen, names, None if until is None else as_time(until))

    def _is_computing(self) -> bool:
        return self._run.path.has_step_under_way or bool(self._run.branches.turns)

    def _is_blocked(self) -> bool:
        """Whether all that it has asked of us has reached us, and has to wait."""
        run, program = self._run, self._state.program
        calls, open_waits = [program.calls.get(name) for name in run.program.awaited], run.waits.open
        if not 0 < run.branches.waiting == len(calls) + len(open_waits):
            return False
        if self._is_computing() or run.calls.catching_up or not program.waits.keys() >= open_waits.keys():
            return False
        if not all(op is not None and op.id in self._state.ledger.open and not op.doubt_accepted for op in calls):
            return False
        return (
            not any(waits.can_end(self._state, program.waits[name], self._now()) for name in open_waits)
            and self._is_quiet()
        )

    @property
    def _position(self) -> object:
        """It changes whenever the run may have come on."""
        return self._state.program.news_n, len(self._state.program.steps), self._run.path.progress

    async def _watch(self, execution: Execution) -> ev.Unloaded | None:
        run, state = self._run, self._state
        blocked_at: object = None
        since = quiet_for = 0.0
        while not (execution.is_over or state.life.is_over or advance.cannot_recover(state) or self._must_leave):
            await execution.pause(min(max(quiet_for / 4, _TICK_SECONDS), _LINGER_SECONDS))
            is_blocked = self._is_blocked()
            if self._position != blocked_at or not is_blocked:
                blocked_at, since = self._position, anyio.current_time()
            quiet_for = anyio.current_time() - since
            if not (is_blocked and (quiet_for >= _LINGER_SECONDS or self._berth.is_crowded() or state.program.deaths)):
                continue
            # With no pool this process exists for the task, and its lease shows that someone is there.
            if not (self._lease.in_pool and await self._may_unload(execution, quiet_for)):
                await self._stay_loaded(quiet_for)
            elif not execution.is_over and self._position == blocked_at and self._is_blocked():
                run.branches.closed = True
                return self._unloaded(state.chain.n, tuple(run.waits.open))
        if self._berth.draining.is_set() and not execution.is_over:
            await self._drain()
        return None

    async def _stay_loaded(self, quiet_for: float) -> None:
        program = self._state.program
        if quiet_for >= _TICK_SECONDS:
            self._berth.make_room()
        if program.deaths and quiet_for >= _LONG_LINGER_SECONDS:
            # Saying one of its waits again shows that it was not what killed its last worker.
            await self._lease.decide(
                lambda _: next((program.waits[name].terms for name in self._run.waits.open if self._is_blocked()), None)
            )

    async def _drain(self) -> None:
        run, state = self._run, self._state
        run.branches.closed = True
        while run.tenure.has_task and (state.calls_in_flight or (self._is_computing() and not state.life.is_over)):
            await anyio.sleep(_TICK_SECONDS)

    async def _may_unload(self, execution: Execution, quiet_for: float) -> bool:
        if quiet_for >= _LONG_LINGER_SECONDS and status.standing(self._state, self._now()).status == "needs_decision":
            return True
        return await execution.only_waits()

    async def _let_unwind(self, execution: Execution) -> None:
        """A thread cannot be ended, and a step on one may still write in the workspace."""
        run = self._run
        await execution.pause(_UNWIND_SECONDS)
        while self._lease.folder is not None and run.path.has_step_under_way and run.tenure.has_task:
            await anyio.sleep(_TICK_SECONDS)

    async def _conclude(self, execution: Execution) -> None:
        error = execution.error
        if isinstance(error, errors.Unavailable | errors.StoreError | errors.LeaseLost):
            raise error
        if error is not None and not isinstance(error, errors.PathLeft):
            if not isinstance(error, errors.DeadreckonError | errors.NeedsDecision | errors.BatchFailed):
                logger.warning("%s: its program failed", self._state.id, exc_info=error)
            if not isinstance(error, Exception | SystemExit):  # nothing would ever run it again
                error = errors.DeadreckonError(errors.describe(error))
        with suppress(errors.PathLeft):
            await self._run.conclude(error, execution.answer)

    async def _tidy_up(self) -> ev.Unloaded | None:
        """The function has ended, or is not to run. The ledger may have more to do."""
        state, tenure = self._state, self._run.tenure
        was_over, ended_at = state.life.is_over, state.chain.n

        def is_tidy() -> bool:
            if not tenure.has_task or (self._berth.draining.is_set() and not state.calls_in_flight):
                return True
            if advance.cannot_recover(state) or was_over > state.life.is_over:
                return not state.calls_in_flight
            timer = reconciliation.next_timer(state, self._now())
            hosts_children = not self._lease.in_pool and state.life.answer is not None and state.family.unfinished
            return self._is_quiet() and not hosts_children and (timer is None or timer > self._now() + _NEAR_SECONDS)

        await tenure.until(is_tidy)
        if self._must_leave or was_over > state.life.is_over:
            return None
        return self._unloaded(state.chain.n if state.life.is_over else ended_at)
