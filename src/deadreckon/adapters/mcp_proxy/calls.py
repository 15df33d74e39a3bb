"""One tools/call: onto the ledger, to the server, and back to the agent in words that it cannot mistake."""

import math
import secrets
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
import msgspec
from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from deadreckon.adapters.ledgered import CallResult, split_repeat, validated
from deadreckon.adapters.mcp_proxy import catalog, ledger_tool
from deadreckon.adapters.mcp_proxy.agent import Asking
from deadreckon.adapters.mcp_proxy.catalog import ServedTool
from deadreckon.adapters.mcp_proxy.dialect import Json
from deadreckon.adapters.mcp_proxy.lease import SharedTask
from deadreckon.adapters.mcp_proxy.settling import offer_for_unsettled
from deadreckon.client.program.task import Task
from deadreckon.concurrency.groups import background_tasks
from deadreckon.concurrency.waiting import awaited
from deadreckon.errors import (
    ApprovalNeeded,
    CallFailed,
    DeadreckonError,
    LeaseLost,
    NeedsDecision,
    NotFound,
    OutcomeUnknown,
)
from deadreckon.mcp import results
from deadreckon.mcp.rounds import Unfinished
from deadreckon.projections.decide import cases
from deadreckon.projections.decide.settlement import LOOK_BEFORE_ASKING_SECONDS
from deadreckon.projections.state import memory
from deadreckon.projections.views import inbox
from deadreckon.projections.views.summary import OperationSummary
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import as_time
from deadreckon.tools.definition import InvalidArguments, Rejected

_DOUBT = "outcome unknown. It may or may not have taken effect. Do not repeat it, and do not report it as done."
_WAITING = {"unknown": "finding out whether the call took effect", "intended": "waiting until the call may be sent"}
_TICK_SECONDS = 0.5
_PROGRESS_SECONDS = 5.0


def _text(words: str) -> Json:
    return {"type": "text", "text": words}


def not_run(why: str) -> Json:
    return {"content": [_text(f"Not run: {why}")], "isError": True}


def _from_receipt(receipt: Any) -> Json:
    return dict(receipt) if results.is_result(receipt) else {"content": [_text(CallResult(receipt).text)]}


@dataclass
class Memory:
    """What the calls of one proxy share."""

    awaited: set[str] = field(default_factory=set)
    told_duplicates: set[tuple[str, int]] = field(default_factory=set)


class ProxiedCall:
    def __init__(self, shared: SharedTask, entry: ServedTool, params: Json, common: Memory, asking: Asking) -> None:
        self._shared, self._entry, self._memory, self._asking = shared, entry, common, asking
        self.is_settled = False
        self._arguments, self._repeat_of = split_repeat(params.get("arguments") or {})
        self._meta: Json = params.get("_meta") or {}
        self._contract = cases.for_arguments(entry.tool.contract, self._arguments)
        self._reads = self._contract.effect == "none"
        self._name: str | None = None
        self._maybe_sent = False
        self._answer: Json | MCPError | None = None
        """What the server last said to this very call."""
        self._reading = anyio.CancelScope()

    async def _send(self, name: str, arguments: Json, meta: Json | None) -> types.CallToolResult:
        link, answer_by = self._entry.link, anyio.current_time() + self._contract.timeout
        self._maybe_sent, self._answer = True, None
        gone, self._reading = self._reading.cancel_called, anyio.CancelScope()
        with self._reading:
            if not gone:
                try:
                    meta = self._meta | (meta or {})
                    self._answer = answer = await catalog.send(link, name, arguments, meta, self._asking, answer_by)
                except MCPError as error:
                    self._answer = None if isinstance(error, ConnectionClosedError) else error
                    if self._reads and isinstance(error, Unfinished):  # another attempt would put the same questions
                        raise Rejected(error.message) from error
                    raise
                return types.CallToolResult.model_validate(answer)
        raise Rejected("the agent cancelled it")

    async def _claim_name(self, task: Task, canonical: bytes) -> str:
        """The same call as one that is unsettled is that one, asked again. Any other is new, so no read is stale."""
        stem = f"mcp/{digest(msgspec.json.encode([self._entry.tool.name, self._repeat_of]) + canonical)[:32]}/"
        states = ("intended",) if self._reads else ("intended", "attempted", "unknown")
        for op in await task.unsettled():
            if op.name and op.name.startswith(stem) and op.name not in self._memory.awaited and op.state in states:
                self._maybe_sent = op.state != "intended"
                return op.name
        return stem + secrets.token_hex(8)

    async def run(self, entries: Collection[ServedTool]) -> Json:
        try:
            canonical = validated(self._entry.tool, self._arguments)
        except InvalidArguments as error:
            return not_run(f"the arguments are not valid: {error}")
        try:
            try:
                return await self._held(entries, canonical)
            except LeaseLost:
                return await self._held(entries, canonical)  # under the same name, so it is not sent anew
        except (DeadreckonError, NeedsDecision) as error:
            if self._maybe_sent and not self._reads:
                return self._unknown(f"This call: {_DOUBT}\n{error}")
            return not_run(str(error))
        finally:
            self._memory.awaited.discard(self._name or "")
            if self._reads:  # to cancel an outside action would only leave its outcome unknown
                self._reading.cancel()

    async def _held(self, entries: Collection[ServedTool], canonical: bytes) -> Json:
        async with self._shared.held() as task:
            self._name = name = self._name or await self._claim_name(task, canonical)
            self._memory.awaited.add(name)
            await offer_for_unsettled(task, entries)
            result = await self._while_patient(task, name)
            news = [] if self._reads else await self._news(task)
            return result | {"content": [*result.get("content", ()), *news]} if news else result

    async def _news(self, task: Task) -> list[Json]:
        """Each duplicate is told once, with the next result of an outside action."""
        found = await awaited(task._run(lambda run: run.calls.duplicates()))
        new = [op for op in found if (op.id, op.duplicates) not in self._memory.told_duplicates]
        self._memory.told_duplicates.update((op.id, op.duplicates) for op in new)
        return [_text(f"{memory.call_text(op)} took effect {op.duplicates + 1} times. Tell the user.") for op in new]

    async def _own(self, task: Task) -> OperationSummary | None:
        return next((op for op in await task.unsettled() if op.name == self._name), None)

    async def _while_patient(self, task: Task, name: str) -> Json:
        result, wait = None, self._shared.client.settings.wait

        async def keep_company(scope: anyio.CancelScope) -> None:
            """Reports progress while the ledger waits, and ends a wait for a service that keeps putting it off."""
            began, reported_at = anyio.current_time(), -math.inf
            with suppress(DeadreckonError):
                while True:
                    await anyio.sleep(_TICK_SECONDS)
                    own, waited = await self._own(task), anyio.current_time() - began
                    if own is None or own.state not in ("intended", "unknown"):
                        continue
                    if own.state == "intended" and own.attempts and waited > wait:
                        return scope.cancel()
                    if waited >= reported_at + _PROGRESS_SECONDS:
                        reported_at = waited
                        await self._asking.progress(round(waited, 1), None, _WAITING[own.state])

        async with background_tasks() as group:
            group.start_soon(keep_company, group.cancel_scope)
            result = await self._outcome(task, name, anyio.current_time() + min(wait, LOOK_BEFORE_ASKING_SECONDS))
        return result or self._with_answer(not_run("the service asks for a later try. Make the same call again then."))

    async def _outcome(self, task: Task, name: str, looks_until: float) -> Json:
        """A lookup often finds a receipt long before its verdict is due, so the first few are waited for."""
        tool = self._entry.through(self._send)
        while True:
            try:
                receipt = await task.perform(name, tool, self._arguments, guard_repeats=True, repeat_of=self._repeat_of)
            except CallFailed as error:
                return await self._failed(task, error)
            except ApprovalNeeded as error:
                return await self._waits(task, error, f"Ask the user to run: deadreckon approve {task.id} {error.op}")
            except OutcomeUnknown as error:
                if error.for_model is not None:
                    return self._unknown(error.for_model)
                if error.verdict_at is None or anyio.current_time() >= looks_until:
                    return await self._waits(task, error, self._way_on(task, error))
                await anyio.sleep(_TICK_SECONDS)
                continue
            self.is_settled = True
            return await self._happened(task, name, receipt)

    async def _happened(self, task: Task, name: str, receipt: Any) -> Json:
        op = task._running.state.program.calls[name]
        is_own_return = isinstance(self._answer, dict) and not op.reason
        result = self._answer if isinstance(self._answer, dict) and is_own_return else _from_receipt(receipt)
        remark = memory.remark_on(op) if op.was_sent_in_parts or op.attempts[-1].outcome == "refused" else None
        return result | {"content": [*result.get("content", ()), _text(remark)]} if remark else result

    def _way_on(self, task: Task, error: OutcomeUnknown) -> str:
        if error.verdict_at is None:
            state = task._running.state
            op = state.ledger.operations[error.op or ""]
            resolve = inbox.resolve_command(state, op, "happened|not-happened" + "|partly" * (op.size > 1))
            return f"Ask the user to see to it with: {resolve}"
        left = math.ceil(error.verdict_at - self._shared.now())
        return (
            f"Nobody needs to be asked: the service is being checked. The verdict on {error.op} is due in {left} s, "
            f"at {as_time(error.verdict_at):%Y-%m-%d %H:%M:%S} UTC. Then {ledger_tool.NAME} will show it."
        )

    def _with_answer(self, result: Json, words: str = "The server's answer:") -> Json:
        said = self._answer
        blocks = [_text(said.message)] if isinstance(said, MCPError) else said.get("content") if said else None
        return result | {"content": [*result["content"], _text(words), *blocks]} if blocks else result

    def _unknown(self, words: str) -> Json:
        """Never flagged as an error: a model that reads "failed" sends it again."""
        result = {"content": [_text(words)], "isError": False}
        return self._with_answer(result, "The server's answer, which does not prove that nothing happened:")

    async def _waits(self, task: Task, error: NeedsDecision, way_on: str) -> Json:
        own = await self._own(task)
        if own is None or own.state != "intended":
            return self._unknown(f"{error.op}: {_DOUBT} {way_on}")
        if isinstance(error, ApprovalNeeded):
            return not_run(f"{error.op} needs a person's approval. {way_on}\nThen make the same call again.")
        return not_run(
            f"outside actions are held while the outcome of {error.op} is unknown. {way_on}\n"
            f"If this call is {error.op} in other words, drop it. Ask for it later only if it is another action."
        )

    async def _failed(self, task: Task, error: CallFailed) -> Json:
        op = task._running.state.ledger.operations[error.repeats or error.op]
        if error.reworded or (op.has_acted and op.state == "failed"):
            return {"content": [_text(error.for_model)], "isError": True}
        if error.repeats is not None:
            try:
                earlier = _from_receipt(await task.receipt(error.repeats))
            except NotFound:
                return self._unknown(f"This exact action was tried as {error.repeats}: {_DOUBT}")
            note = (
                f"Not sent again: this exact action already happened as {error.repeats}, and its result follows. "
                f'If you mean to do it a second time, call again with {REPEAT_ARGUMENT}="{error.repeats}".'
            )
            remark = [_text(memory.remark_on(op) or "")] if op.was_sent_in_parts else []
            return earlier | {"content": [_text(note), *earlier["content"], *remark]}
        if isinstance(self._answer, MCPError):
            raise self._answer
        if self._answer is not None and op.attempts and op.attempts[-1].outcome == "refused":
            return self._answer
        return {"content": [_text(error.for_model)], "isError": True}
