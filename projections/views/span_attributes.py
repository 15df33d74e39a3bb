"""What spans say, in the words of OpenTelemetry's GenAI conventions where those have any."""

from itertools import takewhile

import msgspec

from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Said, Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Payload, Snapshot, Usage, shorten

Attribute = str | int | float | bool | tuple[str, ...]
Attributes = dict[str, Attribute]

REASON = "deadreckon.reason"
_ID_CHARS = 128
_USAGE = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
    "cost": "deadreckon.cost",
}


def _model(task: Task) -> Attributes:
    """The log does not say which model a program asks. A script's path is no model's name."""
    kind, _, name = task.setup.model.partition(":")
    if task.setup.own_loop:
        return {}
    return {"gen_ai.provider.name": kind.partition("-")[0], "gen_ai.request.model": kind if kind == "script" else name}


def agent(task: Task) -> Attributes:
    name = task.setup.program or task.setup.wrapped or ("program" if task.setup.own_loop else "deadreckon")
    attributes: Attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    attributes |= {"deadreckon.task.parent": task.family.lineage.parent} if task.family.lineage else {}
    attributes |= {"deadreckon.task.origin": task.origin.task} if task.origin else {}
    return attributes | _model(task) | {"gen_ai.conversation.id": task.id}


def chat(task: Task) -> Attributes:
    return {"gen_ai.operation.name": "chat", "gen_ai.conversation.id": task.id, **_model(task)}


def usage(spent: Usage, less: Usage = Usage()) -> Attributes:  # noqa: B008
    amounts = {key: (getattr(spent, name) or 0) - (getattr(less, name) or 0) for name, key in _USAGE.items()}
    return {key: round(amount, 10) for key, amount in amounts.items() if amount}


def _finish_reason(body: ev.ModelReplied) -> str:
    return "length" if body.cut_short else "tool_call" if body.intents else "stop"


def reply(body: ev.ModelReplied) -> Attributes:
    return usage(body.usage) | {"gen_ai.response.finish_reasons": (_finish_reason(body),), "deadreckon.turn": body.turn}


def call(op: Operation, call_id: str) -> Attributes:
    attributes: Attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": shorten(op.tool, _ID_CHARS),
        "gen_ai.tool.call.id": shorten(call_id, _ID_CHARS),
        "deadreckon.operation.id": op.id,
        "deadreckon.operation.state": op.state,
        "deadreckon.operation.attempts": len(op.attempts),
    }
    optional = {"deadreckon.name": op.name, "deadreckon.operation.undoes": op.undoes}
    optional |= {"deadreckon.operation.effect": op.attempts[-1].contract.effect} if op.attempts else {}
    return attributes | {key: value for key, value in optional.items() if value}


def snapshot(taken: Snapshot) -> Attributes:
    return {f"deadreckon.snapshot.{name}": getattr(taken, name) for name in ("id", "entries", "size", "added_bytes")}


# The rest is content.


def reason(text: str) -> Attributes:
    return {REASON: text} if text else {}


def call_content(op: Operation) -> Attributes:
    result: Attributes = {"gen_ai.tool.call.result": op.receipt.text} if op.receipt is not None else {}
    return {"gen_ai.tool.call.arguments": op.args.text} | result | reason(op.reason)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _text(payload: Payload) -> list[dict[str, object]]:
    return [{"type": "text", "content": payload.text}] if payload.text else []


def _output(parts: list[dict[str, object]], finish_reason: str) -> Attributes:
    return {"gen_ai.output.messages": _json([{"role": "assistant", "parts": parts, "finish_reason": finish_reason}])}


def _input(*said: Payload) -> Attributes:
    return {"gen_ai.input.messages": _json([{"role": "user", "parts": _text(each)} for each in said])} if said else {}


def messages(asked: Payload | None, answer: Payload | None) -> Attributes:
    return (_input(asked) if asked is not None else {}) | (_output(_text(answer), "stop") if answer is not None else {})


def turn(task: Task, body: ev.ModelReplied) -> Attributes:
    """Its input is only what is new since the last reply. The whole of it would grow with the square of the turns."""
    earlier = reversed(task.memory.entries)
    next(earlier)  # this reply
    said = [each.content for each in takewhile(lambda each: isinstance(each, Said), earlier) if isinstance(each, Said)]
    calls: list[dict[str, object]] = [
        {"type": "tool_call", "id": each.call_id, "name": each.tool, "arguments": each.args.value}
        for each in body.intents
    ]
    prompt = [task.prompt] if body.turn == 1 else []
    return _input(*prompt, *reversed(said)) | _output([*_text(body.text), *calls], _finish_reason(body))
