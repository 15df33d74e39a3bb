"""One request of an agent without a handshake, over all its round trips.

Such an agent cannot be asked a question. It is given a result that asks for input, and sends the request again with
the answers. Meanwhile the work waits here, so the follow-up goes on with the same attempt and starts nothing.
"""

import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import anyio
from mcp import types
from mcp.shared.exceptions import MCPError
from mcp.shared.jsonrpc_dispatcher import progress_token_from_params

from deadreckon.adapters.mcp_proxy.agent import IDLE_SECONDS, Asking
from deadreckon.adapters.mcp_proxy.dialect import Json, Params, without_tasks

Notify = Callable[[str, Params], Awaitable[None]]

_NEEDS = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling", "roots/list": "roots"}


@dataclass(eq=False)
class _Question:
    request: Json
    answer: Json | None = None
    closed: anyio.Event = field(default_factory=anyio.Event)


class Exchange(Asking):
    def __init__(self, subject: Json) -> None:
        self.subject = subject
        """The method and those params that every round repeats."""
        self.shown: dict[str, dict[str, _Question]] = {}
        """By `requestState`. An answer counts only for the very question that was shown, not for a later one."""
        self.scope = anyio.CancelScope()
        self._open: dict[str, _Question] = {}
        self._outcome: Json | Exception | None = None
        self._listeners: list[Notify] = []
        self._changed = anyio.Event()
        self._deserted = False
        """A question has run out of time. Another attempt is not to wait as long again, unless the agent is back."""

    @property
    def present(self) -> bool:
        return bool(self._listeners)

    @property
    def waits_for_answers(self) -> bool:
        return bool(self._open) and self._outcome is None

    def _wake(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    def _adopt(self, params: Json) -> None:
        """Each round has its own `_meta`."""
        self.capabilities = without_tasks(params["_meta"][types.CLIENT_CAPABILITIES_META_KEY])
        self.log_level = params["_meta"].get(types.LOG_LEVEL_META_KEY)
        self.progress_token = progress_token_from_params(params)

    async def run(self, work: Callable[[], Awaitable[Json]]) -> None:
        try:
            with self.scope:
                try:
                    self._outcome = await work()
                except Exception as error:
                    self._outcome = error
                self._wake()
                await anyio.sleep_forever()  # for a follow-up that is late, or is sent again
        finally:
            self._end()

    def _end(self) -> None:
        if self._outcome is None:
            self._outcome = MCPError(types.INTERNAL_ERROR, "the request was given up")
        for question in self._open.values():
            question.closed.set()
        self._open.clear()
        self._wake()

    async def notify(self, method: str, params: Params) -> None:
        if self._listeners:
            await self._listeners[-1](method, params)

    def _check(self, questions: Json) -> None:
        if self._outcome is not None or (self._deserted and not self.present):
            raise MCPError(types.INTERNAL_ERROR, "the agent no longer waits for this request")
        for question in questions.values():
            if (needed := _NEEDS.get(question["method"])) not in self.capabilities:
                required: Json = {"requiredCapabilities": {needed: {}} if needed else {}}
                message = f"the agent does not answer {question['method']}"
                raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, message, required)

    async def ask(self, questions: Json) -> Json:
        self._check(questions)
        asked = {key: _Question(request) for key, request in questions.items()}
        self._open |= asked
        self._wake()
        try:
            for question in asked.values():
                await question.closed.wait()
        finally:
            self._deserted = not all(question.closed.is_set() for question in asked.values())
            self._open = {key: question for key, question in self._open.items() if question is not asked.get(key)}
        if any(question.answer is None for question in asked.values()):
            raise MCPError(types.INTERNAL_ERROR, "the agent did not come back with an answer")
        return {key: question.answer for key, question in asked.items()}

    async def round(self, params: Json, notify: Notify) -> Json:
        """Takes the answers in this request, and gives the next questions or the result."""
        self._adopt(params)
        answers = params.get("inputResponses") or {}
        for key, question in self.shown.get(params.get("requestState") or "", {}).items():
            if key in answers and self._open.get(key) is question:
                question.answer = answers[key]
                self._open.pop(key).closed.set()
        self._listeners.append(notify)
        self._deserted = False
        self.scope.deadline = math.inf
        try:
            while not self._open and self._outcome is None:
                await self._changed.wait()
        except anyio.get_cancelled_exc_class():
            if len(self._listeners) == 1:
                self.scope.cancel()
            raise
        finally:
            self._listeners.remove(notify)
        return self._reply()

    def _reply(self) -> Json:
        if not self.present:
            self.scope.deadline = anyio.current_time() + IDLE_SECONDS
        if self._open:
            self.shown[state := secrets.token_urlsafe(16)] = dict(self._open)
            requests = {key: question.request for key, question in self._open.items()}
            return {"resultType": "input_required", "inputRequests": requests, "requestState": state}
        if not self.shown:
            self.scope.cancel()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return dict(self._outcome or {})
