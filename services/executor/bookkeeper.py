"""Puts what a command's watch and gateway report to `advance`, and into the log."""

import asyncio
import logging
from concurrent.futures import CancelledError

import anyio

from deadreckon.errors import DeadreckonError, WorkspaceGone
from deadreckon.projections.decide import answers, attempts, hosts
from deadreckon.projections.decide.wants import Answer, Connect, Ready, Send
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.gateway import (
    Accounts,
    Advertised,
    Answered,
    AnyReport,
    Missed,
    Passage,
    Reaching,
    Sending,
    Write,
)
from deadreckon.schemas.values import Blob, Payload, Snapshot
from deadreckon.services.executor import request_records
from deadreckon.services.executor.lease import Fenced, Lease, keep_as_evidence

logger = logging.getLogger(__name__)

_NO_LEASE = Passage("its worker no longer has the task, so nothing more may go out.", 503)
# Some clients log in only once they are asked to, and then send the request again.
_ASKS_FOR_LOGIN, _MOST_LOGINS = 401, 5
_DIGEST_LABEL = b"deadreckon: the secret for the digests of a task's requests"


class Bookkeeper:
    def __init__(self, lease: Lease) -> None:
        self._lease, self._state = lease, lease.state
        self._loop = asyncio.get_running_loop()
        self._secret: bytes | None = None
        self.refused: set[str] = set()
        """The commands that were kept from something which a later one may be allowed."""

    def accounts_of(self, command: str) -> Accounts:
        """For the threads of a watch and a gateway."""

        def account(report: AnyReport) -> Passage:
            try:
                return asyncio.run_coroutine_threadsafe(self.take(command, report), self._loop).result()
            except (CancelledError, RuntimeError):  # the worker is ending
                return _NO_LEASE
            except Exception as error:
                logger.exception("a report of %s was not recorded", command)
                return Passage(f"it could not be recorded ({type(error).__name__}).", 503)

        return account

    async def take(self, command: str, report: AnyReport) -> Passage:
        try:
            match report:
                case Reaching():
                    return await self._reach(self._state.ledger.operations[command], report)
                case Sending():
                    return await self._send(self._state.ledger.operations[command], report)
                case Answered() if report.op:
                    await self._answered(report)
                case Missed() if report.op:
                    await self._lease.decide(lambda task: answers.missed(task, report.op))
                case Advertised():
                    write = await self._recordable(Sending(report.address, "https", "POST", report.path, "", 0))
                    while await self._lease.decide(lambda task: answers.pushed(task, write, report.refs)):
                        pass
        except (Fenced, WorkspaceGone):
            return _NO_LEASE
        except DeadreckonError as error:
            return Passage(f"it could not be recorded: {error}", 503)
        return Passage()

    async def _ask(self, request: Connect | Send) -> Answer:
        ready = Ready()

        def decide(_: Task) -> ev.Body | None:
            nonlocal ready
            ready = self._lease.advance(request)
            return ready.append

        while ready.answer is None:
            await self._lease.decide(decide)
        if ready.answer.kind not in ("done", "invalid", "connection"):
            self.refused.add(request.command.id)
        return ready.answer

    def _wanted(self, command: Operation, write: Write) -> Send:
        context = self._lease.context
        by_job = self._state.ledger.job_of(command) is not None
        return Send(command, write, context.new_key(), self._lease.epoch, context.machine.clock(), by_job)

    async def _reach(self, command: Operation, reaching: Reaching) -> Passage:
        answer = await self._ask(Connect(command, reaching))
        if answer.kind == "connection":
            answer = await self._ask(self._wanted(command, Write.of_connection(reaching.address)))
            if answer.kind == "done" and answer.op is not None:
                await self._lease.append(ev.OperationConfirmed(answer.op.id, Payload("the connection was let through")))
                answer = await self._ask(Connect(command, reaching))
        return _passage(answer)

    async def _recordable(self, request: Sending) -> Write:
        if self._secret is None:
            self._secret = await self._lease.with_repository(lambda granted: granted.cipher.identify(_DIGEST_LABEL))
        mask = self._lease.context.log.mask
        return request_records.recordable(request, self._state.authority.policy, self._secret, mask.finds_in)

    async def _send(self, command: Operation, request: Sending) -> Passage:
        lease, write, policy = self._lease, await self._recordable(request), self._state.authority.policy
        if hosts.is_scratch(policy, write.address) and not write.needs_approval:
            return _passage(await self._ask(Connect(command, Reaching(write.address, "connection"), is_request=True)))
        if self._state.life.is_over and not lease.in_pool:  # the lease is about to be given back
            return Passage("a job's writes are held until its task runs again.")
        if hosts.is_push(write.method, write.path):
            await self._commit_files(command)
        answer = await self._ask(self._wanted(command, write))
        if answer.kind != "done" or (op := answer.op) is None:
            return _passage(answer)
        if not lease.held:
            await self._answered(Answered(op.id, len(op.attempts), problem="its worker lost the task", sent=False))
            raise Fenced
        header = hosts.contract(policy, write.address).key_header if write.key is None else None
        return Passage(op=op.id, attempt=len(op.attempts), headers={header: op.key} if header else {})

    async def _commit_files(self, command: Operation) -> None:
        """So that the pushed commit survives a wipe. A tool's half-made changes must not be committed with it."""

        def is_clear(task: Task) -> bool:
            return all(op.external for op in task.files.uncommitted)

        def record(snapshot: Snapshot | None) -> ev.FilesCommitted | None:
            return ev.FilesCommitted(command.id, snapshot) if snapshot and is_clear(self._state) else None

        while self._lease.folder is not None and not await self._lease.commit(self._lease.checkpoint, record):
            if is_clear(self._state):
                return
            await self._lease.task.until(lambda task: is_clear(task) or not self._lease.held)

    async def _answered(self, report: Answered) -> None:
        lease, op = self._lease, self._state.ledger.operations.get(report.op)
        if op is None or op.write is None or report.attempt > len(op.attempts):
            return  # the log has lost it
        outcome = answers.outcome(op.write, report)
        content = Payload(outcome.value, await self._stored(report.reply) if outcome.kind == "receipt" else None)

        def record(task: Task) -> ev.Body:
            if op.state == "attempted" and report.attempt == len(op.attempts) and task.holds(op.attempts[-1].epoch):
                if report.status == _ASKS_FOR_LOGIN and op.approval and len(op.attempts) < _MOST_LOGINS:
                    return ev.AttemptRefused(op.id, outcome.value)  # so its approval stands
                return attempts.result(task, op, outcome, content, None)
            return ev.EvidenceRecorded(op.id, report.attempt, outcome.kind, content)

        try:
            if report.missed or report.broke_off:
                await lease.decide(lambda task: answers.missed(task, op.id))
            await lease.decide(record)
            while await lease.decide(lambda task: answers.overtaken(task, op)):
                pass
        except Fenced:
            await keep_as_evidence(lease, op, report.attempt, outcome)
            raise

    async def _stored(self, reply: bytes) -> Blob | None:
        """Until the command's result is committed, and after a rewind, the model may have to be shown it."""
        reply = self._lease.context.log.mask.value(reply)
        with anyio.move_on_after(self._lease.context.settings.lease_seconds):
            try:
                if reply.strip():
                    return Blob(await self._lease.with_repository(lambda it: it.put_blob(reply)), len(reply), "reply")
            except DeadreckonError as error:  # the verdict matters more
                logger.warning("a reply could not be stored: %s", error)
        return None


def _passage(answer: Answer) -> Passage:
    if answer.kind == "done":
        return Passage()
    return Passage(answer.reason, 403 if answer.kind in ("invalid", "approval") else 409)
