"""Plays a script over OpenAI's and Anthropic's streaming protocols, and is as strict as they are about results."""

import json

from support.http_server import Server


class ModelServer(Server):
    def __init__(self):
        super().__init__()
        self.script, self.requests, self.answered, self.rejected = [], [], [], []
        self.faults = []
        """Each request takes one: an HTTP status with an optional message, or "cut" for a stream that breaks off."""
        self._holds = {}

    def hold(self, turn):
        """Stop in the middle of this turn's reply, once."""
        gate = self._holds[turn] = self.new_gate()
        return gate

    def results(self, request=-1):
        return [content for _, content in _results(self.requests[request]["messages"])]

    def handle(self, exchange):
        request = exchange.json()
        self.requests.append(request)
        if problem := _problem(request["messages"]):
            self.rejected.append(problem)
            return exchange.reply({"error": {"message": problem}}, 400)
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, tuple):
            return exchange.reply({"error": {"message": fault[1]}}, fault[0], {"Retry-After": "0"})
        turn = 1 + sum(message["role"] == "assistant" for message in request["messages"])
        reply = self.script[turn - 1] if "tools" in request else {"text": "a summary"}
        if not request.get("stream"):
            self.answered.append(turn)
            return exchange.reply(_whole_completion(reply, turn))
        exchange.send_response(200)
        exchange.send_header("Content-Type", "text/event-stream")
        exchange.end_headers()
        *events, last = (_anthropic if exchange.path.endswith("/messages") else _openai)(reply, turn)
        exchange.wfile.write("".join(events).encode())
        if gate := self._holds.pop(turn, None):
            gate.hold()
        if fault != "cut":
            self.answered.append(turn)
            exchange.wfile.write(last.encode())
        return None


def _blocks(message):
    return message["content"] if isinstance(message.get("content"), list) else []


def _results(messages):
    for message in messages:
        if message["role"] == "tool":
            yield message["tool_call_id"], message["content"]
        yield from ((b["tool_use_id"], b["content"]) for b in _blocks(message) if b["type"] == "tool_result")


def _problem(messages):
    for i, message in enumerate(messages):
        calls = [call["id"] for call in message.get("tool_calls") or ()]
        following = messages[i + 1 : i + 1 + max(1, len(calls))]
        calls += [block["id"] for block in _blocks(message) if block["type"] == "tool_use"]
        if calls and [call_id for call_id, _ in _results(following)] != calls:
            return f"the calls {calls} are not followed by their results"
        for call in message.get("tool_calls") or ():
            try:
                json.loads(call["function"]["arguments"])
            except ValueError:
                return "the history holds arguments that are not JSON"
    return None


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def _arguments(call):
    return call["args"] if isinstance(call["args"], str) else json.dumps(call["args"])


def _whole_completion(reply, turn):
    calls = [
        {"id": f"call_{turn}_{i}", "type": "function", "function": {"name": c["tool"], "arguments": _arguments(c)}}
        for i, c in enumerate(reply.get("calls", ()))
    ]
    message = {"role": "assistant", "content": reply.get("text"), **({"tool_calls": calls} if calls else {})}
    return {
        "id": f"reply-{turn}",
        "object": "chat.completion",
        "created": 1,
        "model": "stand-in",
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110},
    }


def _openai(reply, turn):
    deltas = [{"role": "assistant"}, *reply.get("deltas", ())]
    deltas += [{"content": part} for part in _halves(reply["text"])] if "text" in reply else []
    for i, call in enumerate(reply.get("calls", ())):
        head, tail = _halves(_arguments(call))
        function = {"name": call["tool"], "arguments": head}
        first = {
            "index": i,
            "id": f"call_{turn}_{i}",
            "type": "function",
            "function": function,
            **call.get("extra", {}),
        }
        deltas += [{"tool_calls": [first]}, {"tool_calls": [{"index": i, "function": {"arguments": tail}}]}]
    finish = reply.get("finish") or ("tool_calls" if "calls" in reply else "stop")
    end = [{"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}]
    end.append({"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}})
    yield from (f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta}]})}\n\n" for delta in deltas)
    yield "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in end) + "data: [DONE]\n\n"


def _anthropic(reply, turn):
    def event(kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    blocks = list(reply.get("blocks", ()))
    if "text" in reply:
        blocks.append(
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": t} for t in _halves(reply["text"])])
        )
    for i, call in enumerate(reply.get("calls", ())):
        start = {
            "type": "tool_use",
            "id": f"toolu_{turn}_{i}",
            "name": call["tool"],
            "input": {},
            **call.get("extra", {}),
        }
        blocks.append((start, [{"type": "input_json_delta", "partial_json": t} for t in _halves(_arguments(call))]))
    yield event("message_start", message={"role": "assistant", "usage": {"input_tokens": 100, "output_tokens": 1}})
    for index, (start, deltas) in enumerate(blocks):
        yield event("content_block_start", index=index, content_block=start)
        yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield event("content_block_stop", index=index)
    stop = {"stop_reason": "tool_use" if "calls" in reply else "end_turn"}
    yield event("message_delta", delta=stop, usage={"output_tokens": 10}) + event("message_stop")
