"""Control as the lease holder's hand, for a worker over NATS, which has only a token."""

from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
from msgspec.structs import astuple, replace

from deadreckon.config import settings
from deadreckon.errors import Refused, UsageError
from deadreckon.log.task_log import Decide, TaskLog
from deadreckon.projections.decide import attempts, status, wants
from deadreckon.projections.decide.advance import advance
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import commands as cmd
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.envelope import Event, digest
from deadreckon.schemas.values import Payload, Policy, problem_with
from deadreckon.services.control import instructions
from deadreckon.services.control.auth.admission import Sender
from deadreckon.services.control.instructions import Carry, Tell
from deadreckon.storage import payloads
from deadreckon.storage.jsonable import jsonable
from deadreckon.storage.repository import Repository
from deadreckon.tools.arguments import canonical_json

Plan = Callable[[Task], ev.Body | Carry | Tell]


def _storable(value: object) -> None:
    if problem := problem_with(value):
        raise UsageError(f"a value cannot be stored: {problem}")


class WorkerCommand:
    """One command and its reply."""

    def __init__(self, context: Context, task: TaskLog, caller: Sender, repository: Callable[[], Repository]) -> None:
        self._context, self._task, self._caller, self._repository = context, task, caller, repository
        self._state, self._now = task.state, context.machine.now
        self._changed = False

    async def answer(self, command: cmd.Acquire | cmd.Leased) -> cmd.Reply:
        reply = cmd.Reply(ok=True)
        match command:
            case cmd.Acquire():
                reply = replace(reply, epoch=await self._acquire(command))
            case cmd.Report():
                reply = replace(reply, late=await self._report(command))
            case cmd.Found():
                await self._found(command)
            case cmd.Leave():
                await self._leave(command)
            case cmd.Claim():
                reply = replace(reply, next=await self._claim(command))
            case cmd.Recall() | cmd.Record():
                reply = replace(reply, next=await self._step(command))
            case cmd.Finish():
                reply = replace(reply, next=await self._finish(command))
        standing = status.standing(self._state, self._now())
        return replace(reply, n=self._state.chain.n, changed=self._changed, status=standing.status)

    async def _append(self, decide: Decide, request: str | None = None) -> Event | None:
        event = await self._task.append(self._caller.actor, decide, request)
        self._changed = self._changed or event is not None
        return event

    async def _fenced(self, epoch: int, decide: Decide, request: str | None = None) -> Event | None:
        """FENCED: the lease is checked against the very state that the append is guarded on."""

        def fenced(state: Task) -> ev.Body | None:
            instructions.require_lease(state, epoch, self._caller.login)
            return decide(state)

        return await self._append(fenced, request)

    async def _pack(self, value: Any) -> Payload:
        _storable(value)
        value = self._context.log.mask.value(value)
        if (payload := payloads.inline(value)) is not None:
            return payload
        return await self._context.machine.in_thread(lambda: payloads.spill(self._repository(), value))

    async def _unpack(self, payload: Payload | None) -> Any:
        if payload is None or (blob := payload.blob) is None:
            return payload.value if payload else None
        if blob.size > limits.MESSAGE_BYTES:
            raise Refused(f"a value of {blob.size} bytes does not fit a reply. Run this task with the Python client.")
        return await self._context.machine.in_thread(lambda: payloads.whole(self._repository(), blob))

    async def _load_policy(self, epoch: int) -> None:
        """Control's own, as in a pool: a token names no file of ours."""
        path = self._context.settings.config
        if path is not None and path.is_file():
            default = self._state.authority.policy if self._state.setup.config else Policy()
            loaded = ev.PolicyLoaded(settings.read_file(path).get("policy", default))
            await self._fenced(epoch, lambda state: None if state.authority.policy == loaded.policy else loaded)

    async def _acquire(self, command: cmd.Acquire) -> int:
        worker = subjects.outside_worker(self._caller.login, command.worker)

        def only(kind: type[ev.Body], state: Task) -> ev.Body | None:
            body = instructions.acquisition(state, command, worker, self._now())
            return body if isinstance(body, kind) else None

        while instructions.acquisition(self._state, command, worker, self._now()) is not None:
            await self._append(partial(only, ev.TaskResumed))
            await self._append(partial(only, ev.LeaseAcquired), command.request_id)
        epoch = self._state.leases.epoch
        await self._load_policy(epoch)
        recovered = ev.RecoveryFinished(epoch, 0.0)
        await self._fenced(epoch, lambda state: None if (lease := state.leases.current) and lease.ready else recovered)
        return epoch

    async def _follow(self, command: cmd.Claim | cmd.Finish, plan: Plan) -> cmd.Instruction:
        """Append what the plan asks for, until it has something to tell the worker."""

        def event(state: Task) -> ev.Body | None:
            return step if isinstance(step := plan(state), ev.Body) else None

        while True:
            await anyio.lowlevel.checkpoint()  # so that control's deadline holds
            await self._fenced(command.epoch, event)
            instructions.require_lease(self._state, command.epoch, self._caller.login)
            step = plan(self._state)
            if isinstance(step, Carry):
                await self._gate(command, step.op)
            elif isinstance(step, Tell):
                args, value = await self._unpack(step.args), await self._unpack(step.value)
                return replace(step.instruction, args=args, value=value)

    async def _gate(self, command: cmd.Claim | cmd.Finish, op: Operation) -> None:
        await self._load_policy(command.epoch)
        fingerprint = op.fingerprint or attempts.fingerprint(op.tool, canonical_json(await self._unpack(op.args)))

        def gated(state: Task, *, claiming: bool) -> ev.Body | None:
            if state.ledger.in_flight or command.request_id in state.chain.requests:
                return None
            claim = wants.Claim(op, attempts.Meaning(fingerprint), command.epoch, self._context.machine.clock())
            body = instructions.RemoteRun(state, command).advance(claim, self._now()).append
            return body if isinstance(body, ev.AttemptStarted) == claiming else None

        # The request's id goes on the claim alone, so that a repeat of the request finds that attempt.
        if not await self._fenced(command.epoch, partial(gated, claiming=True), command.request_id):
            await self._fenced(command.epoch, partial(gated, claiming=False))

    async def _claim(self, command: cmd.Claim) -> cmd.Instruction:
        name, tool, contract = command.name, command.tool, instructions.checked_contract(command)
        instructions.require_lease(self._state, command.epoch, self._caller.login)
        _storable(command.args)
        self._context.log.mask.refuse_in_call(name, tool, command.args)
        hashed = digest(canonical_json(command.args))[:32]
        known = self._state.program.calls.get(name)
        args = known.args if known and known.digest == hashed else await self._pack(command.args)

        declare = wants.Declare(tool, contract, command.reach, command.offers)

        def plan(state: Task) -> ev.Body | Carry | Tell:
            call = wants.Call(name, declare, args, hashed, self._context.new_key(), command.guarded, command.repeat_of)
            recording = self._advance(call).append
            return recording or instructions.for_call(state, state.program.calls[name], command, self._now())

        return await self._follow(command, plan)

    def _advance(self, request: wants.Request) -> wants.Ready:
        ready = advance(self._state, wants.Wants(request), self._now())
        instructions.raise_refusal(ready.answer)
        return ready

    async def _finish(self, command: cmd.Finish) -> cmd.Instruction:
        instructions.require_lease(self._state, command.epoch, self._caller.login)
        answer = await self._pack(command.answer)
        return await self._follow(command, lambda state: instructions.for_ending(state, command, answer, self._now()))

    async def _report(self, command: cmd.Report) -> bool:
        decide = partial(instructions.reported, command=command, login=self._caller.login)
        needed = decide(self._state, receipt=Payload()) is not None
        receipt = await self._pack(jsonable(command.receipt)) if needed else Payload()
        event = await self._append(partial(decide, receipt=receipt), command.request_id)
        return isinstance(event.body, ev.EvidenceRecorded) if event else not self._state.holds(command.epoch)

    async def _found(self, command: cmd.Found) -> None:
        instructions.require_lease(self._state, command.epoch, self._caller.login)
        kept = (command.receipts or [])[: limits.RECEIPTS_PER_LOOKUP]
        receipts = tuple([await self._pack(jsonable(each)) for each in kept])
        decide = partial(instructions.looked_up, command=command, receipts=receipts)
        await self._fenced(command.epoch, lambda state: decide(state, now=self._now()), command.request_id)

    async def _step(self, command: cmd.Recall | cmd.Record) -> cmd.Instruction:
        instructions.require_lease(self._state, command.epoch, self._caller.login)
        name = command.name
        is_new = isinstance(command, cmd.Record) and name not in self._state.program.steps
        value = await self._pack(command.value) if isinstance(command, cmd.Record) and is_new else Payload()

        def decide(state: Task) -> ev.Body | None:
            if isinstance(command, cmd.Recall):
                return self._advance(wants.Step(name, command.kind == "turn")).append
            if self._advance(wants.Step(name)).answer == wants.Answer("done"):
                return None
            if any(not 0 <= (count or 0) < 2**53 for count in astuple(command.usage)):
                raise UsageError("usage counts tokens and dollars, and cannot be below 0 or past 2**53")
            return ev.StepRecorded(name, command.kind, value, command.usage)

        await self._fenced(command.epoch, decide)
        if self._advance(wants.Step(name)).answer == wants.Answer("done"):
            return cmd.Instruction("done", value=await self._unpack(self._state.program.steps[name].value))
        return cmd.Instruction("run")

    async def _leave(self, command: cmd.Leave) -> None:
        def leaving(state: Task) -> ev.Body | None:
            held = instructions.holds(state, command.epoch, self._caller.login)
            return instructions.leaving(state, command.epoch, self._now()) if held else None

        while await self._append(leaving):
            pass
