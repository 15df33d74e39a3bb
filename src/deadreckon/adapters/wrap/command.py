"""One start of the wrapped command, as the attempt of a `shell` call."""

import asyncio
import shlex
import threading
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from deadreckon.adapters.wrap import news
from deadreckon.adapters.wrap.agent import Agent, Launch
from deadreckon.adapters.wrap.hooks import Hooks
from deadreckon.errors import DeadreckonError
from deadreckon.gateway import escort
from deadreckon.host import processes
from deadreckon.projections.state.operation import Operation
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.gateway import Accounts, Address, AnyReport, Passage, Prompting, Reaching, Terms
from deadreckon.services.executor import host_lookup
from deadreckon.services.executor.bookkeeper import Bookkeeper
from deadreckon.services.executor.lease import Lease
from deadreckon.tools.definition import Call, Rejected, Tool, Uncertain, tool

_YEAR_SECONDS = 365 * 86_400
_GLANCE_SECONDS = 0.02


def result_for(status: int | None) -> str:
    return f"exit status {status}"


class WrappedCommand:
    def __init__(self, lease: Lease, arguments: Sequence[str], agent: Agent | None, output: int | None) -> None:
        self._lease, self._arguments, self._agent, self._output = lease, arguments, agent, output
        self._books, self._loop = Bookkeeper(lease, host_lookup.find), asyncio.get_running_loop()
        self._hooks: Hooks | None = None
        self._has_ended = threading.Event()
        self.process_id: int | None = None
        """While it runs."""
        self.status: int | None = None
        """As a shell gives it. None unless it has ended by itself."""
        self.was_told_to_end = False
        self.held: str | None = None
        self.problem: str | None = None
        self.last_words: str | None = None
        self.remarks: list[str] = []

    def as_tool(self) -> Tool[..., Any]:
        @tool(effect="external", on_unknown="continue", repeatable=True, timeout=_YEAR_SECONDS)
        async def shell(call: Call, command: str) -> str:
            return await self._attempt(self._lease.state.ledger.operations[call.op])

        return shell.as_command("all")

    def _give_up(self, why: str) -> None:
        self.problem = self.problem or why

    async def _attempt(self, op: Operation) -> str:
        async with AsyncExitStack() as stack:
            try:
                launch = Launch(self._arguments)
                if self._agent is not None:
                    self._hooks = Hooks(self._lease, self._agent, op, self._give_up)
                    launch = await stack.enter_async_context(self._hooks.serving())
                guard, started = await self._start(op, launch)
            except (DeadreckonError, OSError) as error:
                self._give_up(str(error))
                raise Rejected(f"it was not started: {error}") from error
            try:
                cut_short = await self._watch(op, started)
            finally:
                with anyio.CancelScope(shield=True):
                    await self._lease.context.machine.in_thread(partial(self._end, op, guard, started))
            if self._hooks is not None:
                self.last_words = await self._hooks.conclude(has_succeeded=self.status == 0 and not self._is_cut_off)
        if why := cut_short or self.problem:
            raise Uncertain(why)
        if self._is_cut_off:
            raise Uncertain(result_for(self.status))
        return result_for(self.status)

    @property
    def was_interrupted(self) -> bool:
        """A command that catches a signal may exit with any status. Only a script's 0 is believed then."""
        has_given_way = self.was_told_to_end and (self.status != 0 or self._agent is not None)
        return has_given_way or self.status in processes.ENDED_BY_FORCE

    @property
    def _is_cut_off(self) -> bool:
        """An agent that fails may have had calls running, whose results its model never saw."""
        return self.was_interrupted or (self._agent is not None and self.status != 0)

    def _owner(self, op: Operation) -> str:
        return f"{self._lease.context.worker}/{op.key}"

    async def _start(self, op: Operation, launch: Launch) -> tuple[escort.Escort, processes.Started]:
        lease, state, home = self._lease, self._lease.state, self._lease.context.home.path
        assert lease.folder is not None
        # A prompt may say anything, and is no command.
        text = self._arguments[0] if self._agent else shlex.join(self._arguments)
        if why := escort.why_unwatched(text, None):
            self.remarks.append(f"Connections that went round the gateway are not recorded, since {why}.")
            if refusal := (await self._books.take(op.id, Reaching(Address(""), "connection"))).refusal:
                raise Rejected(refusal)
        forbidden, routes = escort.forbidden(lease.context.settings), self._agent.own_traffic if self._agent else None
        terms = Terms(state.id, state.authority.policy, forbidden, is_wrapped=True, agents_routes=routes)
        guard = escort.Escort(terms, self._accounts(op), home / "run" / "roots")
        attached = processes.Attached(launch.arguments, launch.variables, launch.input, self._output)
        command = processes.Command(text, lease.folder, lease.spool, self._owner(op), (), None, False, home, attached)
        started = guard.start(command)
        self.process_id = started.command.pid
        return guard, started

    def _accounts(self, op: Operation) -> Accounts:
        accounts = self._books.accounts_of(op.id)

        def account(report: AnyReport) -> Passage:
            if isinstance(report, Prompting):
                passage = self._before_prompt()
            elif (passage := accounts(report)).is_held:
                self.held = self.held or passage.refusal
            if passage.refusal is not None and (self.held or self.problem):
                self._has_ended.wait()  # or it would take the refusal for the service's answer, and go on
            if passage.refusal is not None and self._hooks is not None:
                self._hooks.was_refused = True
            if passage.refusal is not None and REPEAT_ARGUMENT in passage.refusal:
                return replace(passage, refusal=f"{passage.refusal} {news.HOW_TO_REPEAT}")
            return passage

        return account

    def _before_prompt(self) -> Passage:
        """Only by now does its conversation have the results of its last calls."""
        if self._hooks is None:
            return Passage()
        if self.held:
            return Passage(self.held)
        return Passage(asyncio.run_coroutine_threadsafe(self._hooks.before_prompt(), self._loop).result(), 503)

    async def _watch(self, op: Operation, started: processes.Started) -> str | None:
        """Wait for the command, or return why it must be ended."""
        while (status := started.command.poll()) is None or self.held:
            if self.held or self.problem:
                return f"it was ended, since a write had to wait: {self.held}" if self.held else self.problem
            if op.halted:
                return "the task was stopped"
            if op.state != "attempted" or not self._lease.held:
                self._give_up("its lease ran out, as it does while this process is suspended")
            await anyio.sleep(_GLANCE_SECONDS)
        self.status = status if status >= 0 else 128 - status
        return None

    def _end(self, op: Operation, guard: escort.Escort, started: processes.Started) -> None:
        self.process_id = None
        try:
            if self.status is not None and not self._is_cut_off:  # as for the `tee` in `exec > >(tee log)`
                processes.wait_briefly_for(self._owner(op))
            ended = processes.end(self._owner(op), leader=started.command.pid if self.status is None else None)
        finally:
            self._has_ended.set()
            remarks = guard.close()
            with suppress(BrokenPipeError):
                started.copier.communicate(b"\n")
        if self.status is not None:
            self.remarks += remarks
            self.remarks += ["what it left running was ended"] if ended else []
