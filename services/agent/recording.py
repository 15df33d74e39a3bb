"""Turns a model's answer into an event."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.contracts import REPEAT_ARGUMENT
from deadreckon.schemas.values import problem_with, shorten
from deadreckon.services.agent.model import ToolCall
from deadreckon.services.agent.turn import Accepted
from deadreckon.storage.jsonable import jsonable

_ARGUMENTS_BYTES_PER_REPLY = 128 * limits.KIB


def _parse(call: ToolCall) -> tuple[Any, str | None]:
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


async def prepare(context: Context, task: Task, accepted: Accepted) -> Callable[[Task], ev.ModelReplied]:
    """Store what is too large for the event. Operation ids are given at the append, as others take some too."""
    answer, turn, seen, model, form = accepted
    cut_short, dropped_calls = answer.ending == "cut", 0
    if cut_short:  # any of its calls may lack arguments, or count on one that was to follow
        answer, dropped_calls = dataclasses.replace(answer, calls=[], raw=None), len(answer.calls)
    allowance = min(limits.INLINE_BYTES, _ARGUMENTS_BYTES_PER_REPLY // max(1, len(answer.calls)))
    intents = []
    for call in answer.calls:
        arguments, problem = _parse(call)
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
