"""Builds a request from a task's memory."""

import base64
import hashlib
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from deadreckon.projections.state import memory
from deadreckon.projections.state.memory import Turn
from deadreckon.projections.state.task import Said, Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import REPEAT_ARGUMENT, ToolDefinition
from deadreckon.schemas.values import Payload, RequestForm
from deadreckon.schemas.work import Role
from deadreckon.services.agent import forms
from deadreckon.services.agent.model import Message, PastCall, PastReply, Picture, Request

_SYSTEM = f"""\
You are an agent that works unattended. Carry out the task with the tools, then reply with no tool call to finish.
Your process may be restarted; your memory and files come back. Messages that begin with \
{memory.NOTE_PREFIX.strip()} come from the runtime and say what changed.
Every outside action is kept in a ledger. If a result says that its outcome is unknown, neither repeat the action \
nor claim that it happened."""
_WORKSPACE = "\nCommands run in the workspace folder, and paths are relative to it."
_NO_IMAGES = "\n[The image is not shown: this model or its server takes none.]"


async def build(context: Context, task: Task, form: RequestForm | None, role: Role = "values") -> Request:
    """The request for the state as it is now, whatever happens to the task while the model answers."""
    turn, setup, form = task.memory.turns - task.memory.forgotten_turns + 1, task.setup, form or RequestForm()
    conversation, history = memory.conversation_later(task), _History(context, task.id, role, setup.model, form)
    built: list[Message] = []

    async def messages() -> list[Message]:
        built[:] = built or [await history.message(entry) for entry in conversation()]
        return built

    tools = msgspec.convert(await history.unpack(task.authority.definitions or Payload([])), list[ToolDefinition])
    system = _SYSTEM + (_WORKSPACE if setup.has_workspace else "")
    cache_key = hashlib.sha256(task.id.encode()).hexdigest()[:32]
    return Request(turn, system, messages, tools, setup.model_options, form, cache_key)


@dataclass(frozen=True)
class _History:
    context: Context
    task_id: str
    role: Role
    model: str
    form: RequestForm

    async def unpack(self, payload: Payload) -> Any:
        return await self.context.unpack(self.task_id, payload, self.role)

    async def message(self, entry: Said | Turn) -> Message:
        if isinstance(entry, Said) and entry.content.blob is not None and entry.content.blob.kind == "reply":
            return f"{memory.NOTE_PREFIX}{entry.content.text}\n{await self.unpack(entry.content)}"
        if isinstance(entry, Said):
            return ("" if entry.by_person else memory.NOTE_PREFIX) + str(await self.unpack(entry.content))
        reply, is_own = entry.reply, self._is_own(entry.reply)
        pairs = zip(reply.intents, entry.results, strict=True)
        calls = [await self._call(intent, result, is_own) for intent, result in pairs]
        raw = await self.unpack(reply.raw) if reply.raw is not None and is_own else None
        return PastReply(await self.unpack(reply.text), calls, raw, reply.prefix)

    def _is_own(self, reply: ev.ModelReplied) -> bool:
        """Another model or API would refuse its reasoning, and may refuse its ids."""
        then, now = forms.of_event(reply, reply.model), self.form
        same_name = reply.model.partition(":")[2] == self.model.partition(":")[2]
        return same_name and (then.api, then.generation) == (now.api, now.generation)

    async def _call(self, intent: ev.Intent, result: memory.Result, is_own: bool) -> PastCall:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", intent.tool)[:64] or "unnamed"
        # Servers parse the history too, and would refuse for ever a call that they cannot read.
        rewritten = intent.problem is not None or name != intent.tool or not memory.echoed_whole(intent)
        if intent.problem is not None:
            arguments = {}
        elif memory.echoed_whole(intent):
            arguments = await self.unpack(intent.args)
            arguments = arguments | ({REPEAT_ARGUMENT: intent.repeat_of} if intent.repeat_of else {})
        else:
            arguments = {"excerpt_of_long_arguments": intent.args.text}
        # Nine letters and digits suit every provider.
        call_id = intent.call_id if is_own else f"op{intent.op.removeprefix('op-'):0>7}"
        if result.images and not self.form.images:
            return PastCall(call_id, name, arguments, rewritten, result.text + _NO_IMAGES, result.error)
        pictures = []
        for image in result.images:
            data = await self.context.unpack_bytes(self.task_id, Payload(blob=image.blob), self.role)
            pictures.append(Picture(image.media_type, base64.b64encode(data).decode()))
        return PastCall(call_id, name, arguments, rewritten, result.text, result.error, tuple(pictures))
