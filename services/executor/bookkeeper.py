"""Puts what a command's watch and gateway report to `advance`, and into the log."""

import asyncio
import hmac
import logging
from concurrent.futures import CancelledError
from contextlib import suppress

from msgspec.structs import replace

from deadreckon.concurrency.groups import background_tasks
from deadreckon.errors import DeadreckonError, WorkspaceGone
from deadreckon.projections.decide import answers, attempts, hosts, request_terms
from deadreckon.projections.decide.wants import Answer, Connect, Groundwork, Ready, Send
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.gateway import (
    KEPT_REPLY_BYTES,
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
from deadreckon.services.executor import (
    host_lookup,
    replayed_replies,
    request_arguments,
    request_records,
    request_store,
)
from deadreckon.services.executor.lease import Fenced, Lease, keep_as_evidence
from deadreckon.services.executor.lookups import Lookups
from deadreckon.services.executor.program import Offer
from deadreckon.services.executor.request_store import Kept
from deadreckon.tools.definition import InvalidArguments

logger = logging.getLogger(__name__)

_NO_LEASE = Passage("its worker no longer has the task, so nothing more may go out.", 503)
# Some clients log in only once they are asked to, and then send the request again.
_ASKS_FOR_LOGIN, _MOST_LOGINS = 401, 5
_DIGEST_LABEL = b"deadreckon: the secret for the digests of a task's requests"
_LOOKUP_LABEL = b"deadreckon: the secret for the digests of what its lookups list"


class Bookkeeper:
    def __init__(self, lease: Lease, find_receipts: host_lookup.Find) -> None:
        self._lease, self._state, self._find_receipts = lease, lease.state, find_receipts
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
                self.refused.add(command)
                return Passage(f"it could not be recorded ({type(error).__name__}).", 503)

        return account

    async def take(self, command: str, report: AnyReport) -> Passage:
        try:
            match report:
                case Reaching() | Sending() if command not in self._state.ledger.operations:
                    return Passage("the log has lost the command that it comes from.", 503)
                case Reaching():
                    return await self._reach(self._state.ledger.operations[command], report)
                case Sending():
                    return await self._send(self._state.ledger.operations[command], report)
                case Answered() if report.op:
                    await self._answered(report)
                case Missed() if report.op:
                    await self._missed(command, report.op)
                case Advertised():
                    write = await self._recordable(Sending(report.address, "https", "POST", report.path, "", 0))
                    while await self._lease.decide(lambda task: answers.pushed(task, write, report.refs)):
                        pass
        except (Fenced, WorkspaceGone):
            return _NO_LEASE
        except DeadreckonError as error:
            self.refused.add(command)
            return Passage(f"it could not be recorded: {error}", 503)
        return Passage()

    async def _ask(self, request: Connect | Send, sending: Sending | None = None) -> Answer:
        ready, context, own = Ready(), self._lease.context, ""

        def decide(task: Task) -> ev.Body | None:
            nonlocal ready, request, own
            if isinstance(request, Send) and own and own not in task.ledger.open:  # as after a stop. Its key is spent
                request, own = replace(request, key=context.new_key(), groundwork=None), ""
            ready = self._lease.advance(request)
            return ready.append

        while ready.answer is None:
            if (event := await self._lease.decide(decide)) and isinstance(event.body, ev.RequestIntended):
                own = event.body.op
            op = ready.answer.op if ready.answer is not None and ready.answer.kind == "compute" else None
            if op is not None and sending is not None and isinstance(request, Send):
                groundwork = await self._groundwork(op, sending, request.write)
                request, ready = replace(request, groundwork=groundwork, clock=context.machine.clock()), Ready()
        if ready.answer.kind not in ("done", "invalid", "connection", "compute"):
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
        if self._state.setup.wrapped:
            request = replayed_replies.without_boundary(request)
        mask = self._lease.context.log.mask
        return request_records.recordable(request, self._state.authority.policy, self._secret, mask.finds_in)

    async def _send(self, command: Operation, request: Sending) -> Passage:
        lease, write, policy = self._lease, await self._recordable(request), self._state.authority.policy
        if hosts.is_scratch(policy, write.address) and not write.needs_approval:
            return _passage(await self._ask(Connect(command, Reaching(write.address, "connection"), is_request=True)))
        if (terms := request_terms.of(policy, write)).only_reads:
            return replace(_passage(await self._ask(Connect(command, Reaching(write.address, "read")))), is_read=True)
        if self._state.life.is_over and not lease.in_pool:  # the lease is about to be given back
            return Passage("a job's writes are held until its task runs again.")
        if hosts.is_push(write.method, write.path) or self._state.setup.wrapped:
            await self._commit_files(command)
        answer = await self._ask(self._wanted(command, write), request)
        if answer.kind == "replay" and answer.op is not None:
            return await self._replay(answer.op)
        if answer.kind != "done" or (op := answer.op) is None:
            return _passage(answer)
        if not lease.held:
            await self._answered(Answered(op.id, len(op.attempts), problem="its worker lost the task", sent=False))
            raise Fenced
        header = hosts.contract(policy, write.address).key_header if write.key is None else None
        headers = {header: op.key} if header else {}
        whole_from = 200 if self._state.setup.starts_anew else answers.whole_from(terms)
        passage = Passage(op=op.id, attempt=len(op.attempts), headers=headers, whole_from=whole_from)
        return replace(passage, after_lookup=len(op.attempts) == 1 and op.earlier is not None)

    async def _replay(self, op: Operation) -> Passage:
        try:
            return Passage(op=op.id, reply=await replayed_replies.reply_of(self._lease, op))
        except DeadreckonError as error:  # it counts as answered, so a retry in this run would be sent
            return Passage(f"the reply of {op.id} cannot be read: {error}", 503, is_held=True)

    def _kept(self, request: Sending, write: Write) -> Kept | None:
        """None if its lookup could not tell its receipt from another."""
        terms = request_terms.of(self._state.authority.policy, write)
        if terms.lookup is None or self._secret is None or (terms.contract.batch and not write.items):
            return None
        paths, arguments = request_terms.paths_used(terms.lookup, terms.contract.batch), {}
        if paths != {"key"}:
            if (given := request_records.arguments_of(request, write.routes)) is None:
                return None
            named = (path.partition(".")[2] for path in paths if path.startswith("arguments"))
            if not request_arguments.is_clear(given, named):
                return None
            arguments = request_arguments.named(given.values, paths, terms.contract.batch)
        # A secret would be stored as its mask, which no entry matches.
        is_masked = self._lease.context.log.mask.finds_in(arguments)
        return None if is_masked else Kept(arguments, hmac.digest(self._secret, _LOOKUP_LABEL, "sha256").hex())

    async def _groundwork(self, op: Operation, request: Sending, write: Write) -> Groundwork:
        lease = self._lease
        if (kept := self._kept(request, write)) is None:
            return Groundwork()
        blob, earlier = await self._stored(kept.encoded()), None
        async with background_tasks() as stragglers:
            terms = _no_tool, lease.unpack, lease.pack, lease.folder, self._find_receipts
            with suppress(InvalidArguments):  # the policy has just changed
                earlier = await Lookups(lease.context, self._state, stragglers, *terms).look_before_request(
                    op, write, kept
                )
        return Groundwork(Payload(None, blob) if blob else None, earlier)

    async def _commit_files(self, command: Operation) -> None:
        """So that what it sends, such as a commit, survives a wipe. No tool's half-made changes may be among them."""

        def is_clear(task: Task) -> bool:
            return all(op.external for op in task.files.uncommitted)

        def record(snapshot: Snapshot | None) -> ev.FilesCommitted | None:
            if snapshot is None or not is_clear(self._state):
                return None
            # A wrapped script may make thousands of writes with no file changed.
            is_idle = self._state.setup.wrapped and not self._state.files.differ_from(snapshot)
            return None if is_idle else ev.FilesCommitted(command.id, snapshot)

        while self._lease.folder is not None and not await self._lease.commit(self._lease.checkpoint, record):
            if is_clear(self._state):
                return
            await self._lease.task.until(lambda task: is_clear(task) or not self._lease.held)

    async def _answered(self, report: Answered) -> None:
        lease, op = self._lease, self._state.ledger.operations.get(report.op)
        if op is None or op.write is None or report.attempt > len(op.attempts):
            return  # the log has lost it
        outcome = answers.outcome(self._state.authority.policy, op.write, report)
        # Until the command's result is committed, and after a rewind, the model may have to be shown the reply.
        content = Payload(
            outcome.value, await self._stored(self._kept_of(report) if outcome.kind == "receipt" else b"")
        )
        asks_for_login = report.status == _ASKS_FOR_LOGIN and outcome.kind == "refusal"

        def record(task: Task) -> ev.Body:
            if op.state == "attempted" and report.attempt == len(op.attempts) and task.holds(op.attempts[-1].epoch):
                if asks_for_login and op.approval and len(op.attempts) < _MOST_LOGINS:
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

    async def _missed(self, command: str, op_id: str) -> None:
        await self._lease.decide(lambda task: answers.missed(task, op_id))
        if (op := self._state.ledger.operations.get(op_id)) and op.state in ("failed", "intended"):
            self.refused.add(command)  # its client saw a timeout, and not the service's refusal

    def _kept_of(self, report: Answered) -> bytes:
        if self._state.setup.starts_anew:
            return replayed_replies.to_keep(self._lease, report)
        masked: bytes = self._lease.context.log.mask.value(report.reply)
        return masked[:KEPT_REPLY_BYTES]

    async def _stored(self, data: bytes) -> Blob | None:
        return await request_store.stored(self._lease.context, self._lease.with_repository, data)


def _no_tool(op: Operation) -> Offer:
    raise InvalidArguments(f"{op.id} is a request, and has no tool")


def _passage(answer: Answer) -> Passage:
    if answer.kind == "done":
        return Passage()
    status = 403 if answer.kind in ("invalid", "approval") else 409
    return Passage(answer.reason, status, is_held=answer.kind in ("approval", "person", "verdict"))
