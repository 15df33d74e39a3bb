"""The built-in tools that run commands: in the foreground, and as jobs that outlive an exchange."""

import os
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import anyio
from msgspec import Meta

from deadreckon.host import processes, sandbox
from deadreckon.host.sandbox import Jail
from deadreckon.projections.state import memory
from deadreckon.projections.state.task import Job
from deadreckon.runtime import process_cleanup
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.contracts import OnUnknown
from deadreckon.schemas.values import shorten
from deadreckon.services.executor.builtin.files import Offset, read_page
from deadreckon.services.executor.lease import ACTOR, Lease
from deadreckon.tools.definition import Call, Rejected, Tool, tool

LONGEST_COMMAND_SECONDS = 86_400
# Only a process that we could not find keeps the output open for longer.
_LAST_OUTPUT_SECONDS = 5.0


def printed(stem: Path) -> bytes:
    """What a command has printed so far."""
    try:
        with open(f"{stem}.out", "rb") as file:
            return file.read(limits.VALUE_BYTES - limits.KIB)
    except FileNotFoundError:
        return b""


def _past_the_limit(stem: Path) -> str | None:
    if os.path.exists(f"{stem}.out") and os.path.getsize(f"{stem}.out") > limits.VALUE_BYTES:
        return f"it printed more than the limit of {limits.VALUE_BYTES} bytes"
    return None


def _end(started: processes.Started, owner: str) -> int:
    ended = processes.end(owner, started.command.pid)
    with suppress(subprocess.TimeoutExpired):
        started.copier.wait(_LAST_OUTPUT_SECONDS)
    return ended


def clear_spool(stem: Path) -> None:
    for suffix in (".out", ".exit", ".sh", ".footprint"):
        Path(f"{stem}{suffix}").unlink(missing_ok=True)


class Commands:
    def __init__(self, lease: Lease, folder: Path, withheld: tuple[str, ...], jail: Jail | None) -> None:
        self._lease, self._folder, self._withheld, self._jail = lease, folder, withheld, jail
        self._machine = lease.context.machine

    def _spawn(self, command: str, stem: Path, owner: str, *, is_job: bool) -> processes.Started:
        try:
            terms = self._withheld, self._jail, is_job, self._lease.context.home.path
            return processes.spawn(processes.Command(command, self._folder, stem, owner, *terms))
        except (OSError, ValueError) as error:
            raise Rejected(f"the command could not be started: {error}") from error

    async def _shell(self, call: Call, command: str, timeout: float) -> bytes:
        stem, owner = self._lease.spool / call.op, f"{self._lease.context.worker}/{call.key}"
        started = self._spawn(command, stem, owner, is_job=False)
        process = started.command
        try:
            cut_short = await self._watch(process, call, stem, timeout)
        finally:
            with anyio.CancelScope(shield=True):
                ended = await self._machine.in_thread(partial(_end, started, owner))
                process.poll()
        if cut_short := cut_short or _past_the_limit(stem):
            remark = f"{cut_short}; the command and all that it started were ended"
        else:
            remarks = [f"exit status {process.returncode}"] if process.returncode else []
            remarks += [f"{ended} processes that it left running were ended; use start_job for those"] if ended else []
            remark = "; ".join(remarks)
        output = await self._machine.in_thread(partial(printed, stem))
        return output + f"\n[{remark}]".encode() if remark else output or b"[exit status 0, no output]"

    async def _watch(self, process: subprocess.Popen[bytes], call: Call, stem: Path, timeout: float) -> str | None:
        """Wait for the command, or return why it must be ended."""
        started, op = anyio.current_time(), self._lease.state.ledger.operations[call.op]
        while process.poll() is None:
            waited = anyio.current_time() - started
            if waited >= timeout:
                return f"timed out after {timeout:g} s"
            if op.halted:
                return "the task was stopped"
            if not self._lease.state.holds(self._lease.epoch):
                return "its worker lost the task"
            if too_much := _past_the_limit(stem):
                return too_much
            await anyio.sleep(min(0.05, 0.001 + waited / 10))
        return None

    async def _start_job(self, call: Call, command: str) -> str:
        lease = self._lease
        if len(lease.state.ledger.running_jobs) >= limits.JOBS_PER_TASK:
            raise Rejected(f"{limits.JOBS_PER_TASK} jobs are running, which is the limit. Stop one first.")
        job_id = f"job-{len(lease.state.ledger.jobs) + 1}"
        started = ev.JobStarted(job_id, call.op, lease.context.home.host, shorten(command))
        # Recorded first, so that no job can run that a stop does not know of.
        if not await lease.decide(lambda state: None if state.ledger.operations[call.op].halted else started):
            raise Rejected("the task was stopped")
        owner = process_cleanup.job_owner(lease.state, lease.state.ledger.jobs[job_id])
        process = self._spawn(command, lease.spool / job_id, owner, is_job=True).command
        # Until its tag can be seen, whoever tends jobs would take it for lost.
        while process.poll() is None and not await self._machine.in_thread(partial(processes.owned, owner)):
            await anyio.sleep(0.005)
        return f"Started {job_id}."

    def _job(self, job: str) -> Job:
        if job not in self._lease.state.ledger.jobs:
            raise Rejected(f"there is no {job}; there are: {', '.join(self._lease.state.ledger.jobs) or 'none'}")
        return self._lease.state.ledger.jobs[job]

    def tools(self) -> list[Tool[..., Any]]:
        lease, jail = self._lease, self._jail
        on_unknown: OnUnknown = "hold" if lease.state.setup.strict else "continue"
        command_tool = partial(tool, effect="external", on_unknown=on_unknown, repeatable=True)
        if jail is not None and jail.terms.sealed:
            command_tool = partial(tool, effect="workspace", repeatable=True)

        @command_tool(timeout=LONGEST_COMMAND_SECONDS)
        async def shell(
            call: Call, command: str, timeout: Annotated[float, Meta(gt=0, le=LONGEST_COMMAND_SECONDS)] | None = None
        ) -> bytes:
            """Run a shell command in the workspace and return what it printed. timeout is in seconds.

            Anything that the command leaves running is ended. Use start_job for servers and long work.
            """
            return await self._shell(call, command, timeout or lease.state.setup.command_timeout)

        @command_tool()
        async def start_job(call: Call, command: str) -> str:
            """Start a shell command in the background. It runs until it exits or is stopped, also after you answer."""
            return await self._start_job(call, command)

        @tool(effect="none")
        async def job_output(job: str, offset: Offset = 0) -> str:
            """Say whether a job still runs, and what it has printed from this byte offset on."""
            found = self._job(job)
            await process_cleanup.tend_jobs(lease.context, lease.task, ACTOR)
            output = lease.spool / f"{found.id}.out"
            text = read_page(output.open("rb"), offset) if output.exists() else "[its output is not on this host]"
            return f"{job} {memory.job_ending(found.ended) if found.ended else 'is running'}.\n{text}"

        @tool(effect="none")  # ending a job twice is harmless
        async def stop_job(job: str) -> str:
            """End a job and everything that it started."""
            found = self._job(job)
            await lease.decide(lambda _: None if found.ended else ev.StopRequested("job", job))
            await process_cleanup.tend_jobs(lease.context, lease.task, ACTOR)
            return f"{job} has ended."

        if jail is not None:
            shell.description += (
                f"\nIt runs in a sandbox {'with' if jail.terms.network else 'with no'} network. "
                f"It can write only {', '.join((str(sandbox.WORKSPACE), *jail.terms.shared))}, "
                "and a /tmp that is emptied after each command."
            )
        return [shell, start_job, job_output, stop_job]
