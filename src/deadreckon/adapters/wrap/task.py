"""Takes a wrapped command's task as far as it can go: a recovery, one start of the command, and what follows."""

import glob
import os
import shlex
import shutil
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import TaskStatus

from deadreckon import errors
from deadreckon.adapters.wrap.agent import Agent
from deadreckon.adapters.wrap.codex import Codex
from deadreckon.adapters.wrap.command import WrappedCommand, result_for
from deadreckon.adapters.wrap.pi import Pi
from deadreckon.client import last_checks, setups
from deadreckon.client.control import Notify
from deadreckon.client.engine import Engine, started
from deadreckon.client.program.calls import NamedCall
from deadreckon.client.program.entering import RunOptions, without_credentials
from deadreckon.client.program.run import Run, running
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import Settings
from deadreckon.host import folder_claim
from deadreckon.log.task_log import check_id
from deadreckon.projections.decide import reconciliation, status
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import ANY_COMMAND, FilesChoice, shorten
from deadreckon.services.executor.program import Offer

_AGENTS = {kind.name: kind for kind in (Pi, Codex)}
_ENDING = signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP
_PASSED_ON = *_ENDING, signal.SIGUSR1, signal.SIGUSR2


def _has_it_from_the_terminal(number: int) -> bool:
    """Ctrl-C goes to the whole process group, and a command may take a second one as an order to abort."""
    with suppress(OSError), open("/dev/tty") as terminal:
        return number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _check_program(name: str, workspace: Path) -> None:
    if not shutil.which(workspace / name if "/" in name else name):
        where = f"in the workspace {workspace}, where the command runs" if "/" in name else "on PATH"
        where = "there" if os.path.isabs(name) else where
        raise errors.UsageError(f"cannot run {name!r}: there is no such program {where}, or it is not executable")


async def wrap(
    settings: Settings,
    notify: Notify,
    report: Callable[..., Awaitable[int]],
    task_id: str,
    workspace: str,
    command: Sequence[str],
    files: FilesChoice | None,
    output: int | None,
) -> int:
    """The command's exit status if that says it failed, and otherwise what `report` makes of the task."""
    if settings.sandbox:
        raise errors.UsageError("the settings ask for the sandbox, and wrap has none. Set DEADRECKON_SANDBOX=false.")
    async with started(settings, notify=notify) as engine:
        own_status = await _Wrapper(engine, task_id, workspace, command).run(files, output)
        await last_checks.see_to(engine.context, task_id)
        tasks_status = await report(engine.client, await engine.client.task(task_id), seen=own_status is not None)
        return own_status or tasks_status


class _Wrapper:
    def __init__(self, engine: Engine, task_id: str, workspace: str, arguments: Sequence[str]) -> None:
        self._engine, self._id, self._arguments = engine, check_id(task_id), arguments
        self._workspace = setups.workspace_folder(workspace, engine.settings.home)
        kind = _AGENTS.get(os.path.basename(arguments[0]))
        self._agent: Agent | None = kind(arguments, self._workspace) if kind else None
        line = shlex.join(arguments).encode(errors="backslashreplace").decode()
        self._line: str = engine.context.log.mask.value(without_credentials(line))
        self._command: WrappedCommand | None = None

    async def run(self, files: FilesChoice | None, output: int | None) -> int | None:
        """Gives the command's exit status, if it ran and ended by itself. `output` is in place of its stdout."""
        async with background_tasks() as group:
            await group.start(self._pass_signals_on, group.cancel_scope)
            if await self._is_pruned():
                return None
            wrapped = self._agent.name if self._agent else ANY_COMMAND
            entry = RunOptions(
                self._id, str(self._workspace), self._line, (), files, wrapped=wrapped, exclude=self._private
            )
            with suppress(errors.NeedsDecision, errors.Stopped):  # the task's status says what is to be done
                async with running(self._engine, entry) as run:
                    await self._go_on(run, output)
        return self._command.status if self._command and not self._command.problem else None

    @property
    def _private(self) -> tuple[str, ...]:
        """No snapshot may hold the agent's logins."""
        if self._agent is None or not self._agent.folder.is_relative_to(self._workspace):
            return ()
        if self._agent.folder == self._workspace:
            raise errors.UsageError(f"the workspace is the folder in which {self._agent.name} keeps its logins")
        return (f"./{glob.escape(str(self._agent.folder.relative_to(self._workspace)))}",)

    async def _pass_signals_on(self, scope: anyio.CancelScope, *, task_status: TaskStatus[None]) -> None:
        # One that is ignored, as under nohup, stays so for the command.
        with anyio.open_signal_receiver(*(n for n in _PASSED_ON if signal.getsignal(n) != signal.SIG_IGN)) as received:
            task_status.started()
            async for number in received:
                command = self._command
                if command is not None and (process_id := command.process_id) is not None:
                    command.was_told_to_end |= number in _ENDING
                    if not _has_it_from_the_terminal(number):
                        with suppress(ProcessLookupError):
                            os.kill(process_id, number)
                elif number in _ENDING and (command is None or command.status is None):
                    scope.cancel()

    async def _is_pruned(self) -> bool:
        """It refuses a task that is another command's, and what cannot work before a task is made."""
        try:
            task = await self._engine.client.task(self._id)
        except errors.NotFound:
            _check_program(self._arguments[0], self._workspace)
            folder_claim.make_workspace(self._workspace)
            folder_claim.claim(self._engine.context.home, self._workspace, self._id).close()
            return False
        if task.prompt_hash not in ("", digest(self._line.encode())):
            was = f": {shorten(task.prompt.text, 200)}" if task.prompt.text else ""
            raise errors.UsageError(f"{self._id} was started otherwise{was}\nGive the same command, or another id.")
        if task.wrapping.conversation is not None and task.setup.workspace != str(self._workspace):
            raise errors.UsageError(f"the conversation of {self._id} can go on only in {task.setup.workspace}")
        return task.life.pruned is not None

    async def _go_on(self, run: Run, output: int | None) -> None:
        state, notify = run.state, self._engine.client.notify
        await self._until_settled(run)
        if state.life.answer is not None:
            notify(f"{self._id}: it was already finished, so the command is not run again")
            return await run.end(None, state.life.answer.text)
        if (verdict := _ending_on_record(state)) is not None:
            return await run.end(None, verdict)
        if reconciliation.awaited(state, run.lease.context.machine.now()) is not None:
            return None
        _check_program(self._arguments[0], self._workspace)
        if any(each.attempts for each in state.wrapping.runs):
            how = "its conversation goes on" if state.wrapping.conversation else "the command starts anew"
            notify(f"{self._id}: resumed; {how}")
        command = self._command = WrappedCommand(run.lease, self._arguments, self._agent, output)
        with suppress(errors.CallFailed, errors.OutcomeUnknown):
            await run.calls.call(self._next_call(state, command))
        for remark in command.remarks:
            notify(f"{self._id}: {remark}")
        return await self._conclude(run, command)

    def _next_call(self, state: Task, command: WrappedCommand) -> NamedCall:
        runs = state.wrapping.runs
        name = runs[-1].name if runs and runs[-1].state == "intended" else None
        return NamedCall(name or f"run-{len(runs) + 1}", Offer(command.as_tool()), {"command": self._line}, "")

    async def _conclude(self, run: Run, command: WrappedCommand) -> None:
        last = run.state.wrapping.runs[-1]
        if command.problem is not None:
            await run.tenure.append(lambda _: ev.TaskFailed("program", shorten(command.problem or "")))
        elif command.status and not command.was_interrupted:
            await run.tenure.append(lambda _: ev.TaskFailed("program", f"its command exited with {command.status}"))
        elif last.state == "confirmed":
            return await run.end(None, command.last_words or "")
        elif command.held is not None:
            self._engine.client.notify(f"{self._id}: the command was ended, since one of its writes has to wait")
        return await self._until_settled(run)

    async def _until_settled(self, run: Run) -> None:
        """Until all that the ledger can settle by itself within the setting `wait` is settled."""
        now, wait = run.lease.context.machine.now, self._engine.settings.wait

        def is_settled() -> bool:
            standing = status.standing(run.state, now())
            is_near = standing.waits_for == "verdict" and (standing.until or 0) < now() + wait
            is_awaited = is_near and reconciliation.awaited(run.state, now()) is not None
            is_busy = run.lease.advance().has_work or status.is_busy(run.state, now())  # lookups are ours to make
            return not run.tenure.serving or not (is_awaited or is_busy)

        await run.tenure.until(is_settled)


def _ending_on_record(task: Task) -> str | None:
    """To start a command anew would repeat whatever went through its connections."""
    last = next((each for each in reversed(task.wrapping.runs) if each.attempts), None)
    if last is None or not task.setup.starts_anew:
        return None
    if last.resolved_by is not None:
        return last.reason if last.state in ("confirmed", "unknown") else None
    has_succeeded = last.state == "confirmed" and last.receipt is not None and last.receipt.value == result_for(0)
    return "" if has_succeeded and not any(mail.n > last.result_n for mail in task.mail.get("", ())) else None
