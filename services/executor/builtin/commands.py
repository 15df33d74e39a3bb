"""The built-in tools that run commands: in the foreground, and as jobs that outlive an exchange."""

import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import anyio
from msgspec import Meta

from deadreckon.gateway import escort, keeper
from deadreckon.gateway.desk import Desk
from deadreckon.host import processes, sandbox
from deadreckon.host.sandbox import Jail
from deadreckon.projections.decide import hosts
from deadreckon.projections.state import memory, unheard
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Job, Task
from deadreckon.runtime import process_cleanup
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.contracts import Accounted, OnUnknown
from deadreckon.schemas.gateway import Address, Reaching, Terms
from deadreckon.schemas.values import shorten
from deadreckon.services.executor import host_lookup
from deadreckon.services.executor.bookkeeper import Bookkeeper
from deadreckon.services.executor.builtin.files import Offset, read_page
from deadreckon.services.executor.lease import ACTOR, Lease
from deadreckon.tools.definition import Call, Rejected, Tool, Uncertain, tool

LONGEST_COMMAND_SECONDS = 86_400
# Only a process that we could not find keeps the output open for longer.
_LAST_OUTPUT_SECONDS = 5.0
_FATES = {"confirmed": "happened", "unknown": "may have happened"}
_WRITES_TOLD = 10
_SURELY_SHOWN_BYTES = 1000
"""Of the end of an output. A refusal that the command printed there is not said twice."""
_SUDO_REFUSED = b'"no new privileges" flag is set'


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


def _end(started: processes.Started, owner: str, guard: escort.Escort | None) -> tuple[int, list[str]]:
    """How many processes were left, and what the watch and the gateway have to say once its writes are answered."""
    try:
        ended = processes.end(owner, started.command.pid)
    finally:
        remarks = guard.close() if guard else []
    with suppress(subprocess.TimeoutExpired):
        started.copier.wait(_LAST_OUTPUT_SECONDS)
    return ended, remarks


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise Rejected(f"the command could not be started: {error}") from error


def _writes(task: Task, command: Operation, *, always: bool) -> list[str]:
    """A model that sees a failure runs the whole command again, unless it learns that a part has happened."""
    sent = [op for op in unheard.requests_of(task, command) if op.state in _FATES and op.write and op.write.scheme]
    if not always and all(op.state == "confirmed" and not op.missed for op in sent):
        return []
    earlier = [f"and {len(sent) - _WRITES_TOLD} earlier requests"] if len(sent) > _WRITES_TOLD else []
    return [*(f"{memory.call_text(op)} {_FATES[op.state]}" for op in sent[-_WRITES_TOLD:]), *earlier]


def clear_spool(stem: Path) -> None:
    for suffix in (".out", ".exit", ".sh", ".footprint"):
        Path(f"{stem}{suffix}").unlink(missing_ok=True)


class Ran(NamedTuple):
    status: int | None
    cut_short: str | None = None
    """Why we ended it."""
    left_running: int = 0
    remarks: Sequence[str] = ()
    """Of its watch and its gateway."""


class Commands:
    """The simulator replaces `find_receipts`, the desk, `_run` and `_launch`, which need a real machine."""

    find_receipts = staticmethod(host_lookup.find)

    def __init__(self, lease: Lease, folder: Path, withheld: tuple[str, ...], jail: Jail | None) -> None:
        self._lease, self._folder, self._withheld, self._jail = lease, folder, withheld, jail
        self._machine, self._books = lease.context.machine, Bookkeeper(lease, self.find_receipts)
        self._roots = lease.context.home.path / "run" / "roots"
        self._desk: Desk | None = None

    @property
    def _files_outside_count(self) -> bool:
        """Whether a cut-off command is in doubt for the files that it may have changed outside the workspace."""
        return self._lease.state.setup.strict or bool(self._jail and self._jail.terms.shared)

    async def serve_jobs(self) -> None:
        """Until `close`, the task's jobs can reach the ledger. What they did with no lease is recorded first."""
        if self._lease.state.ledger.jobs and self._lease.spool.is_dir():
            await self._open_desk()

    def close(self) -> None:
        if self._desk is not None:
            self._desk.close()

    async def _open_desk(self) -> None:
        state = self._lease.state
        self._desk = self._desk or Desk(self._lease.spool, self._books.accounts_of, lambda: state.authority.policy)
        await self._machine.in_thread(self._desk.delivered.wait)

    def _command(self, text: str, name: str, owner: str, *, is_job: bool) -> processes.Command:
        stem, home = self._lease.spool / name, self._lease.context.home.path
        return processes.Command(text, self._folder, stem, owner, self._withheld, self._jail, is_job, home)

    async def _terms(self, call: Call, text: str) -> Terms | None:
        """None if it runs with no watch and no gateway. If only the watch cannot be had, that is recorded first."""
        lease, policy = self._lease, self._lease.state.authority.policy
        claimed = lease.state.ledger.operations[call.op].attempts[-1].contract
        if claimed.effect != "external" or not (claimed.accounted or hosts.is_guarded(policy)):
            return None
        if escort.why_unwatched(text, self._jail):
            passage = await self._books.take(call.op, Reaching(Address(""), "connection"))
            if passage.refusal is not None:
                raise Rejected(passage.refusal)
        return Terms(lease.state.id, policy, escort.forbidden(lease.context.settings))

    async def _run(self, call: Call, command: processes.Command, terms: Terms | None, timeout: float) -> Ran:
        guard = escort.Escort(terms, self._books.accounts_of(call.op), self._roots) if terms else None
        with _starting():
            started = guard.start(command) if guard else processes.spawn(command)
        process = started.command
        try:
            cut_short = await self._watch(process.poll, call, command.stem, timeout)
        finally:
            with anyio.CancelScope(shield=True):
                ended, refusals = await self._machine.in_thread(partial(_end, started, command.owner, guard))
                process.poll()
        return Ran(process.returncode, cut_short, ended, refusals)

    async def _shell(self, call: Call, text: str, timeout: float) -> bytes:
        command = self._command(text, call.op, f"{self._lease.context.worker}/{call.key}", is_job=False)
        terms = await self._terms(call, text)
        status, cut_short, ended, refusals = await self._run(call, command, terms, timeout)
        if cut_short := cut_short or _past_the_limit(command.stem):
            remarks = [f"{cut_short}; the command and all that it started were ended"]
        else:
            remarks = [f"exit status {status}"] if status else []
            remarks += [f"{ended} processes that it left running were ended; use start_job for those"] if ended else []
        op = self._lease.state.ledger.operations[call.op]
        output = await self._machine.in_thread(partial(printed, command.stem))
        unsaid = [each for each in refusals if each.encode(errors="replace") not in output[-_SURELY_SHOWN_BYTES:]]
        lines = ["; ".join(remarks), *unsaid, *_writes(self._lease.state, op, always=bool(remarks or refusals))]
        if terms and status and _SUDO_REFUSED in output:
            lines.append("sudo works only in a command that names it. Run it as: sudo -n true; COMMAND")
        output += "".join(f"\n[{line}]" for line in lines if line).encode()
        if cut_short or status in processes.ENDED_BY_FORCE:
            await self._note_cut_off(op, cut_short or remarks[0], output, by_us=cut_short is not None)
        elif unheard.invites_a_rerun(self._lease.state, op, was_refused=op.id in self._books.refused):
            await self._lease.append(ev.ReplyMissed(op.id))
        return output or b"[exit status 0, no output]"

    async def _note_cut_off(self, op: Operation, why: str, output: bytes, *, by_us: bool) -> None:
        """Raises Uncertain if that leaves a doubt."""
        lease = self._lease
        is_connected = not hosts.are_all_scratch(lease.state.authority.policy, op.connections)
        if is_connected or (by_us and self._files_outside_count and op.external):
            await lease.append(ev.EvidenceRecorded(op.id, len(op.attempts), "output", await lease.pack(output)))
            raise Uncertain(why)
        if op.traffic and op.traffic.requests:
            await lease.append(ev.ReplyMissed(op.id))

    async def _watch(self, poll: Callable[[], int | None], call: Call, stem: Path, timeout: float) -> str | None:
        """Wait for the command, or return why it must be ended."""
        started, op = anyio.current_time(), self._lease.state.ledger.operations[call.op]
        while poll() is None:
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
        terms = await self._terms(call, command)
        job_id = f"job-{len(lease.state.ledger.jobs) + 1}"
        started = ev.JobStarted(job_id, call.op, lease.context.home.host, shorten(command))
        # Recorded first, so that no job can run that a stop does not know of.
        if not await lease.decide(lambda state: None if state.ledger.operations[call.op].halted else started):
            raise Rejected("the task was stopped")
        owner = process_cleanup.job_owner(lease.state, lease.state.ledger.jobs[job_id])
        if terms is not None:
            with _starting():
                await self._open_desk()
        await self._launch(call, self._command(command, job_id, owner, is_job=True), terms)
        return memory.job_started(job_id)

    async def _launch(self, call: Call, job: processes.Command, terms: Terms | None) -> None:
        with _starting():
            process = keeper.start(job, terms, call.op, self._roots) if terms else processes.spawn(job).command
        # Until its tag can be seen, whoever tends jobs would take it for lost.
        while process.poll() is None and not await self._machine.has_processes(job.owner):
            await anyio.sleep(0.005)

    def _job(self, job: str) -> Job:
        if job not in self._lease.state.ledger.jobs:
            raise Rejected(f"there is no {job}; there are: {', '.join(self._lease.state.ledger.jobs) or 'none'}")
        return self._lease.state.ledger.jobs[job]

    def tools(self) -> list[Tool[..., Any]]:
        lease, jail = self._lease, self._jail
        on_unknown: OnUnknown = "hold" if lease.state.setup.strict else "continue"
        command_tool = partial(tool, effect="external", on_unknown=on_unknown, repeatable=True)
        accounted: Accounted | None = "network" if self._files_outside_count else "all"
        if jail is not None and jail.terms.sealed:
            command_tool, accounted = partial(tool, effect="workspace", repeatable=True), None
        accounted = accounted if lease.has_gateway else None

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
        return [shell.as_command(accounted), start_job.as_command(accounted), job_output, stop_job]
