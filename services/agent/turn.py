"""One try at a turn. It ends in one event, and the lease holder asks again until that event is a reply."""

import dataclasses
import json
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from deadreckon.errors import ModelError
from deadreckon.projections.decide import settlement
from deadreckon.projections.state import memory
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.values import RequestForm, as_time, problem_with, shorten
from deadreckon.services.agent import compaction, forms, prompt, providers, truncation
from deadreckon.services.agent.apis import tool_schemas
from deadreckon.services.agent.model import Answer, BadRequest, Overflow, Request, ToolCall, Transient
from deadreckon.storage.jsonable import jsonable

# A shorter conversation is too long for no model, so a refusal of it has another cause.
_SUSPECT_TOKENS = 2000


class Accepted(NamedTuple):
    answer: Answer
    turn: int
    seen: int
    model: str
    form: RequestForm | None


Ask = Callable[[Request], Awaitable[Answer]]
Discard = Callable[[ev.ReplyDiscarded], Awaitable[None]]
TurnEnd = Accepted | ev.ReplyDiscarded | ev.MemoryCompacted


class TurnAttempt:
    def __init__(self, context: Context, task: Task, form: RequestForm | None, ask: Ask, discard: Discard) -> None:
        self._context, self._task, self._form, self._ask, self._discard = context, task, form, ask, discard
        self._model = task.setup.model
        self._endpoint = providers.endpoint(self._model)

    async def take(self) -> TurnEnd:
        task, threshold = self._task, compaction.threshold(self._task, self._form)
        if (keep_from := compaction.due(task, threshold)) is not None:
            return await compaction.summarize(task, keep_from, "threshold", threshold, self._form, self._ask_summary)
        try:
            return await self._reply()
        except Overflow as error:
            return await self._make_room(error, threshold)
        except BadRequest as error:
            size = sum(map(memory.entry_tokens, memory.conversation(task)))
            if task.memory.only_grew and size >= _SUSPECT_TOKENS:  # servers have too many ways to say "too long"
                return await self._make_room(error, threshold)
            raise

    async def _reply(self) -> TurnEnd:
        task = self._task
        while True:
            turn, seen = task.memory.turns + 1, task.chain.n
            request = await prompt.build(self._context, task, self._form)
            tool_schemas.check(request.form.api, request.tools)
            try:
                answer = await self._ask(request)
                break
            except BadRequest as error:
                if (form := forms.after_refusal(request.form, await request.messages(), str(error))) is None:
                    raise
                self._form = form
        discarded = partial(ev.ReplyDiscarded, turn, self._model, usage=answer.usage)
        if (window := await self._window_if_cut(request, answer)) is not None:
            reason = f"the model's server reads only about {window} tokens, and cut the request without a word"
            await self._discard(discarded("overflow", reason))
            return await self._make_room(ModelError(reason), window // 2)
        match answer.ending:
            case "overflow":
                await self._discard(discarded("overflow", shorten(answer.reason)))
                raise Overflow(answer.reason)
            case "refused" | "broken" as cause:
                return discarded(cause, shorten(answer.reason))
            case "whole" if len(answer.calls) > limits.CALLS_PER_REPLY:
                return discarded("broken", f"it made {len(answer.calls)} calls; the limit is {limits.CALLS_PER_REPLY}")
            case "whole" if not answer.calls and not answer.text.strip():
                return discarded("empty", "the reply was empty")
        return Accepted(answer, turn, seen, self._model, self._form)

    async def _window_if_cut(self, request: Request, answer: Answer) -> int | None:
        endpoint, counted = self._endpoint, answer.usage.input_tokens
        if endpoint is None or endpoint.is_makers:
            return None
        # A known model's name is mostly that model behind a gateway, and sometimes an alias for a local one.
        if endpoint.listing is not None and not truncation.is_usual_window(counted):
            return None
        return truncation.window_if_cut(self._task, request, await request.messages(), counted)

    async def _ask_summary(self, request: Request) -> Answer:
        answer = await self._ask(request)
        if await self._window_if_cut(request, answer) is not None:
            raise Overflow("the server cut the record")
        return answer

    async def _make_room(self, error: ModelError, threshold: int) -> ev.MemoryCompacted:
        if (keep_from := compaction.cut(self._task, threshold, overflowed=True)) is None:
            raise ModelError(
                f"{error}. Nothing is left to compact; use a model with more context, or raise its server's "
                "(for Ollama, OLLAMA_CONTEXT_LENGTH)."
            ) from error
        return await compaction.summarize(self._task, keep_from, "overflow", threshold, self._form, self._ask_summary)


_ARGUMENTS_BYTES_PER_REPLY = 128 * limits.KIB


def _parsed_arguments(call: ToolCall) -> tuple[Any, str | None]:
    """The arguments, and why they cannot be used."""
    arguments = call.arguments
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            return jsonable(arguments), f"the arguments are not valid JSON ({error}): {shorten(arguments, 200)}"
    problem = problem_with(arguments) if isinstance(arguments, dict) else "they must be a JSON object"
    if problem is not None:
        return jsonable(call.arguments), f"the arguments are not valid: {problem}"
    return arguments, None


async def store_reply(context: Context, task: Task, accepted: Accepted) -> Callable[[Task], ev.ModelReplied]:
    """Store what is too large for the event. Operation ids are given at the append, as others take some too."""
    answer, turn, seen, model, form = accepted
    cut_short, dropped_calls = answer.ending == "cut", 0
    if cut_short:  # any of its calls may lack arguments, or count on one that was to follow
        answer, dropped_calls = dataclasses.replace(answer, calls=[], raw=None), len(answer.calls)
    allowance = min(limits.INLINE_BYTES, _ARGUMENTS_BYTES_PER_REPLY // max(1, len(answer.calls)))
    intents = []
    for call in answer.calls:
        arguments, problem = _parsed_arguments(call)
        repeat_of = None
        if problem is None:
            repeat_of = shorten(str(arguments.get(REPEAT_ARGUMENT) or ""), 64) or None
            arguments = {name: value for name, value in arguments.items() if name != REPEAT_ARGUMENT}
        stored = await context.pack(task.id, arguments, allowance)
        intents.append(ev.Intent("", context.new_key(), call.id, shorten(call.name, 100), stored, repeat_of, problem))
    text = await context.pack(task.id, jsonable(answer.text))
    raw = answer.raw if problem_with(answer.raw) is None else jsonable(answer.raw)
    stored_raw = await context.pack(task.id, raw) if raw is not None else None

    def reply(state: Task) -> ev.ModelReplied:
        numbered = tuple(replace(intent, op=state.ledger.op_id(ahead)) for ahead, intent in enumerate(intents, 1))
        sent = answer.request_digest, form, answer.prefix
        return ev.ModelReplied(
            turn, seen, model, text, numbered, stored_raw, answer.usage, cut_short, *sent, dropped_calls
        )

    return reply


_LONGEST_PAUSE_SECONDS = 30.0


def failure_event(task: Task, error: Exception, began: float, now: float) -> ev.ModelUnavailable | ev.TaskFailed:
    """A timer in the log, or else the task's failure. `began` is when the try did."""
    if not isinstance(error, Transient):
        named = [name for name in task.setup.model_options if re.search(rf"\b{re.escape(name)}\b", str(error))]
        hint = f" (change {named[0]} in [model_options], and resume)" if named and isinstance(error, BadRequest) else ""
        return ev.TaskFailed("model", shorten(f"{error}{hint}"))
    tries, lasted = (task.memory.outage.tries + 1, task.memory.outage.lasted) if task.memory.outage else (1, 0.0)
    lasted += max(0.0, now - began)
    left, asked = task.setup.outage_seconds - lasted, error.retry_after or 0.0
    if left <= 0 or asked > left:
        why = f"it asks for a pause of {asked:g} s" if left > 0 else f"that has lasted for {lasted:.0f} s"
        return ev.TaskFailed("model", shorten(f"{error} ({why}, and outage_seconds is {task.setup.outage_seconds:g})"))
    pause = min(left, max(asked, settlement.backoff(f"{task.id}/{task.chain.n}", tries + 1, _LONGEST_PAUSE_SECONDS)))
    return ev.ModelUnavailable(shorten(str(error)), as_time(now + pause), tries, lasted + pause)
