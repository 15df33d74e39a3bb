"""Builds a request from a task's memory."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec

from deadreckon.projections import memory
from deadreckon.projections.memory import Turn
from deadreckon.projections.task import Said, Task
from deadreckon.runtime.context import Context
from deadreckon.schemas.contracts import REPEAT_ARGUMENT, ToolDefinition
from deadreckon.schemas.values import Payload
from deadreckon.schemas.work import Role
from deadreckon.services.agent.model import Message, PastCall, PastReply, Request

_SYSTEM = f"""\
You are an agent that works unattended. Carry out the task with the tools, then reply with no tool call to finish.
Your process may be restarted; your memory and files come back. Messages that begin with \
{memory.NOTE_PREFIX.strip()} come from the runtime and say what changed.
Every outside action is kept in a ledger. If a result says that its outcome is unknown, neither repeat the action \
nor claim that it happened."""
_WORKSPACE = "\nCommands run in the workspace folder, and paths are relative to it."


async def build(context: Context, task: Task, role: Role = "values") -> Request:
    """The request for the state as it is now, whatever happens to the task while the model answers."""
    turn, setup = task.turns - task.forgotten_turns + 1, task.setup
    conversation, unpack = memory.conversation_later(task), partial(context.unpack, task.id, role=role)

    async def messages() -> list[Message]:
        return [await _message(unpack, setup.model, entry) for entry in conversation()]

    definitions = await unpack(task.definitions or Payload([]))
    tools = msgspec.convert(definitions, list[ToolDefinition])
    return Request(turn, _SYSTEM + (_WORKSPACE if setup.has_workspace else ""), messages, tools, setup.model_options)


async def _message(unpack: Callable[[Payload], Awaitable[Any]], model: str, entry: Said | Turn) -> Message:
    if isinstance(entry, Said):
        return ("" if entry.by_person else memory.NOTE_PREFIX) + str(await unpack(entry.content))
    reply, calls = entry.reply, []
    for intent, result in zip(reply.intents, entry.results, strict=True):
        name = re.sub(r"[^A-Za-z0-9_-]", "_", intent.tool)[:64] or "unnamed"
        # Servers parse the history too, and would refuse for ever a call that they cannot read.
        rewritten = intent.problem is not None or name != intent.tool or not memory.echoed_whole(intent)
        if intent.problem is not None:
            arguments = {}
        elif memory.echoed_whole(intent):
            arguments = await unpack(intent.args)
            arguments = arguments | ({REPEAT_ARGUMENT: intent.repeat_of} if intent.repeat_of else {})
        else:
            arguments = {"excerpt_of_long_arguments": intent.args.text}
        calls.append(PastCall(intent.call_id, name, arguments, rewritten, result.text, result.error))
    same_provider = reply.model.partition(":")[0] == model.partition(":")[0]
    raw = await unpack(reply.raw) if reply.raw is not None and same_provider else None
    return PastReply(await unpack(reply.text), calls, raw)
