"""One tools/call: onto the ledger, to the server, and back to the agent in words that it cannot mistake."""

import secrets
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import anyio
import msgspec
from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from deadreckon.adapters.ledgered import CallResult, split_repeat, validated
from deadreckon.adapters.mcp_proxy import catalog
from deadreckon.adapters.mcp_proxy.catalog import ServedTool
from deadreckon.adapters.mcp_proxy.lease import SharedTask
from deadreckon.adapters.mcp_proxy.link import Json
from deadreckon.client.program.task import Task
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
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.envelope import digest
from deadreckon.tools.definition import InvalidArguments, Rejected

_DOUBT = "outcome unknown. It may or may not have taken effect. Do not repeat it, and do not report it as done."


def _text(words: str) -> Json:
    return {"type": "text", "text": words}


def not_run(why: str) -> Json:
    return {"content": [_text(f"Not run: {why}")], "isError": True}


def _from_receipt(receipt: Any) -> Json:
    return dict(receipt) if results.is_result(receipt) else {"content": [_text(CallResult(receipt).text)]}


async def offer_for_unsettled(task: Task, entries: Collection[ServedTool]) -> bool:
    """Lets the task settle or undo what earlier calls left. Whether a contract may yet settle something."""
    left = [op for op in await task.unsettled() if op.state != "intended" or op.undoes]
    tools = {entry.tool.name: entry.tool for entry in entries}
    await task.offer(*{op.tool: tools[op.tool] for op in left if op.tool in tools}.values())
    unknown = [tools[op.tool] for op in left if op.tool in tools and op.state == "unknown"]
    return any(tool.lookup_signature or tool.contract.key_ttl for tool in unknown)


class ProxiedCall:
    def __init__(self, shared: SharedTask, entry: ServedTool, params: Json, awaited: set[str]) -> None:
        self._shared, self._entry, self._awaited = shared, entry, awaited
        self._arguments, self._repeat_of = split_repeat(params.get("arguments") or {})
        self._meta: Json = params.get("_meta") or {}
        self._reads = entry.tool.contract.effect == "none"
        self._name: str | None = None
        self._maybe_sent = False
        self._answer: Json | MCPError | None = None
        """What the server last said to this very call."""
        self._reading = anyio.CancelScope()

    async def _send(self, name: str, arguments: Json, meta: Json | None) -> types.CallToolResult:
        link = self._entry.link
        self._maybe_sent, self._answer = True, None
        gone, self._reading = self._reading.cancel_called, anyio.CancelScope()
        with self._reading:
            if not gone:
                try:
                    self._answer = answer = await catalog.send(link, name, arguments, self._meta | (meta or {}))
                except MCPError as error:
                    self._answer = None if isinstance(error, ConnectionClosedError) else error
                    raise
                return types.CallToolResult.model_validate(answer)
        raise Rejected("the agent cancelled it")

    async def _claim_name(self, task: Task, canonical: bytes) -> str:
        """The same call as one that is unsettled is that one, asked again. Any other is new, so no read is stale."""
        stem = f"mcp/{digest(msgspec.json.encode([self._entry.tool.name, self._repeat_of]) + canonical)[:32]}/"
        states = ("intended",) if self._reads else ("intended", "attempted", "unknown")
        for op in await task.unsettled():
            if op.name and op.name.startswith(stem) and op.name not in self._awaited and op.state in states:
                self._maybe_sent = op.state != "intended"
                return op.name
        return stem + secrets.token_hex(8)

    async def run(self, entries: Collection[ServedTool], attending: AbstractContextManager[None]) -> Json:
        try:
            canonical = validated(self._entry.tool, self._arguments)
        except InvalidArguments as error:
            return not_run(f"the arguments are not valid: {error}")
        try:
            with attending:
                try:
                    return await self._held(entries, canonical)
                except LeaseLost:
                    return await self._held(entries, canonical)  # under the same name, so it is not sent anew
        except (DeadreckonError, NeedsDecision) as error:
            if self._maybe_sent and not self._reads:
                return self._unknown(f"This call: {_DOUBT}\n{error}")
            return not_run(str(error))
        finally:
            self._awaited.discard(self._name or "")
            if self._reads:  # to cancel an outside action would only leave its outcome unknown
                self._reading.cancel()

    async def _held(self, entries: Collection[ServedTool], canonical: bytes) -> Json:
        async with self._shared.held() as task:
            self._name = name = self._name or await self._claim_name(task, canonical)
            self._awaited.add(name)
            await offer_for_unsettled(task, entries)
            tool = self._entry.through(self._send)
            try:
                receipt = await task.perform(name, tool, self._arguments, guard_repeats=True, repeat_of=self._repeat_of)
            except CallFailed as error:
                return await self._failed(task, error)
            except ApprovalNeeded as error:
                return await self._waits(task, error, f"deadreckon approve {task.id} {error.op}")
            except OutcomeUnknown as error:
                if error.for_model is not None:
                    return self._unknown(error.for_model)
                resolve = f'deadreckon resolve {task.id} {error.op} --as happened|not-happened --note "..."'
                return await self._waits(task, error, resolve)
            answer = self._answer
            return answer if isinstance(answer, dict) and not answer.get("isError") else _from_receipt(receipt)

    def _unknown(self, words: str) -> Json:
        """Never flagged as an error: a model that reads "failed" sends it again."""
        said = self._answer
        blocks = [_text(said.message)] if isinstance(said, MCPError) else said.get("content") if said else None
        heard = [_text("The server's answer, which does not prove that nothing happened:"), *blocks] if blocks else []
        return {"content": [_text(words), *heard], "isError": False}

    async def _waits(self, task: Task, error: NeedsDecision, command: str) -> Json:
        own = next((op for op in await task.unsettled() if op.name == self._name), None)
        if own is None or own.state != "intended":
            return self._unknown(f"{error.op}: {_DOUBT} Ask the user to see to it with: {command}")
        if isinstance(error, ApprovalNeeded):
            why = f"{error.op} needs a person's approval"
        else:
            why = f"outside actions are held while the outcome of {error.op} is unknown"
        return not_run(f"{why}. Ask the user to run: {command}\nThen make the same call again.")

    async def _failed(self, task: Task, error: CallFailed) -> Json:
        if error.repeats is not None:
            try:
                earlier = _from_receipt(await task.receipt(error.repeats))
            except NotFound:
                return self._unknown(f"This exact action was tried as {error.repeats}: {_DOUBT}")
            note = (
                f"Not sent again: this exact action already happened as {error.repeats}, and its result follows. "
                f'If you mean to do it a second time, call again with {REPEAT_ARGUMENT}="{error.repeats}".'
            )
            return earlier | {"content": [_text(note), *earlier["content"]]}
        if isinstance(self._answer, MCPError):
            raise self._answer
        if self._answer is not None and self._answer.get("isError"):
            return self._answer
        return {"content": [_text(error.for_model)], "isError": True}
