"""Takes a request through the rules, the faults and the script."""

import base64
import threading
from collections import Counter
from urllib.parse import urlsplit

from support.http_server import Server
from support.model_server import parts
from support.model_server.answer import Answer
from support.model_server.chat import Chat
from support.model_server.messages import Messages
from support.model_server.responses import Responses
from support.model_server.rules import Rejected, require

_USUAL_USAGE = {"input": 100, "output": 10, "cached": 0, "cache_write": 0, "reasoning": 0}


class ModelServer(Server):
    def __init__(self):
        super().__init__()
        self.script = []
        """A reply for each turn, or a list of them, of which each request takes one and the last repeats."""
        self.play = None
        """A function from a request to its reply, in place of the script and the summary."""
        self.faults = []
        """Each valid request takes one: None, (status, message), "cut" for a reply that breaks off, "drop" for none
        at all, or a dict of status, message, type, code and headers, in which 200 is an error in mid-stream."""
        self.outage = None
        """Such a dict, for every request."""
        self.counts = False
        """Whether usage comes from the request, with a prompt cache."""
        self.window, self.truncates = None, False
        """A request with more tokens is refused, or else answered with its prompt tokens clamped."""
        self.takes_images = self.takes_cache_control = True
        self.requests, self.paths, self.answered, self.rejected, self.truncated = [], [], [], [], []
        self._chat, self._responses, self._messages = Chat(), Responses(), Messages()
        self._holds, self._taken, self._cached = {}, Counter(), set()
        self._lock, self._serial = threading.Lock(), 0

    def hold(self, turn):
        """Stop in the middle of this turn's reply, once."""
        gate = self._holds[turn] = self.new_gate()
        return gate

    def results(self, request=-1):
        return parts.result_texts(self.requests[request])

    def images(self, request=-1):
        return [(kind, base64.b64decode(data)) for kind, data in parts.encoded_images(self.requests[request])]

    def rotate_keys(self):
        """As another account would, stop verifying the signatures and encrypted reasoning sent so far."""
        self._responses.rotate_key()
        self._messages.rotate_key()

    def handle(self, exchange):
        path = urlsplit(exchange.path).path
        api = next((api for api in (self._chat, self._responses, self._messages) if path.endswith(api.path)), None)
        if exchange.command != "POST" or not api:
            return _fail(exchange, self._chat, {"status": 404, "message": f"Invalid URL ({exchange.command} {path})"})
        body = exchange.json()
        with self._lock:
            position, self._serial = len(self.requests), self._serial + 1
            serial = self._serial  # tests may shorten `requests`, and ids must not repeat
            self.paths.append(path)
            self.requests.append(body)
            fault = self.outage or self._rejection(api, body) or self._next_fault()
        if fault == "drop":
            return None
        if isinstance(fault, dict) and fault["status"] != 200:
            return _fail(exchange, api, fault)
        is_too_long = self.window is not None and (size := parts.prefix_tokens(body)[-1]) > self.window
        if is_too_long and not self.truncates:
            return _fail(exchange, api, api.overflow(size, self.window).fault)
        turn = api.turn(body)
        if not self.play and "tools" in body and turn > len(self.script) and not fault:
            self.rejected.append(f"the script has no turn {turn}")
            return _fail(exchange, api, {"status": 400, "message": self.rejected[-1]})
        reply = self._reply(body, turn)
        usage = self._usage(api, body, reply)
        if is_too_long:
            self.truncated.append(position)
            usage = usage and usage | {"input": self.window, "cached": 0, "cache_write": 0}
        send = self._stream if body.get("stream") else self._whole
        return send(exchange, api, Answer(body, serial, turn, reply, usage), fault)

    def _rejection(self, api, body):
        try:
            try:
                if not self.takes_cache_control:
                    require(not parts.cache_marks(body), "cache_control: Extra inputs are not permitted")
                if not self.takes_images:
                    kinds = {block["type"] for block in parts.every_block(parts.conversation(body))}
                    require(kinds.isdisjoint(parts.IMAGES), "This model does not support image input.")
                api.check(body)
            except KeyError as missing:
                raise Rejected(f"Missing required parameter: {missing}.", "missing_required_parameter") from None
            except (TypeError, AttributeError) as error:
                raise Rejected(f"Invalid type in the request: {error}", "invalid_type") from None
        except Rejected as rejection:
            self.rejected.append(str(rejection))
            return rejection.fault
        return None

    def _next_fault(self):
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, tuple):
            return {"status": fault[0], "message": "".join(fault[1:]), "headers": {"Retry-After": "0"}}
        return fault

    def _reply(self, body, turn):
        if self.play:
            return self.play(body)
        if "tools" not in body:
            return {"text": "a summary"}
        entry = self.script[turn - 1] if turn <= len(self.script) else {}  # a fault needs no script
        if not isinstance(entry, list):
            return entry
        with self._lock:
            self._taken[turn] += 1
            return entry[min(self._taken[turn], len(entry)) - 1]

    def _usage(self, api, body, reply):
        usage = _USUAL_USAGE | (self._count(api, body, reply) if self.counts else {})
        return None if (scripted := reply.get("usage", {})) is None else usage | scripted

    def _count(self, api, body, reply):
        sizes, reasoning = parts.prefix_tokens(body), parts.tokens(reply.get("thinking"))
        said = sum(parts.tokens(reply.get(key)) for key in ("text", "refusal", "calls", "chunks", "blocks", "deltas"))
        usage = {"input": sizes[-1], "output": said + reasoning, "reasoning": reasoning}
        if marks := [len(sizes) - 1] if api.caches_unasked else parts.cache_marks(body):
            keys = [(api.path, body["model"], digest) for digest in parts.prefix_digests(body)[: max(marks) + 1]]
            usage["cached"] = max((sizes[n] for n, key in enumerate(keys) if key in self._cached), default=0)
            usage["cache_write"] = 0 if api.caches_unasked else sizes[max(marks)] - usage["cached"]
            self._cached.update(keys[mark] for mark in marks)
        return usage

    def _wait(self, turn):
        if gate := self._holds.pop(turn, None):
            gate.hold()

    def _whole(self, exchange, api, answer, fault):
        whole = api.whole(answer)
        self._wait(answer.turn)
        if fault == "cut":
            exchange.send_response(200)
            exchange.send_header("Content-Length", "2")
            exchange.end_headers()
            exchange.wfile.write(b"{")
        elif fault:
            _fail(exchange, api, fault)
        else:
            self.answered.append(answer.turn)
            exchange.reply(whole)

    def _stream(self, exchange, api, answer, fault):
        start, end = api.stream(answer)
        exchange.send_response(200)
        exchange.send_header("Content-Type", "text/event-stream")
        exchange.end_headers()
        exchange.wfile.write(start.encode())
        self._wait(answer.turn)
        if not fault:
            self.answered.append(answer.turn)
            exchange.wfile.write(end.encode())
        elif fault != "cut":
            exchange.wfile.write(api.error_event({"message": "error"} | fault, start).encode())


def _fail(exchange, api, fault):
    exchange.reply(api.error({"message": "error"} | fault), fault["status"], fault.get("headers", {}))
