"""An outside service that keeps its own record of effects. Tests judge by this record, never by our ledger."""

import threading
from urllib.parse import parse_qs, urlsplit

from support.http_server import Server


class Service(Server):
    def __init__(self):
        super().__init__()
        self.effects, self.requests = [], []
        self._holds, self._lock = {}, threading.Lock()

    def hold(self, text, moment, answer=False):
        """Hold the next request with this text "before" or "after" its effect. Unless told to, never answer it."""
        gate = self._holds[text, moment] = self.new_gate()
        gate.answers = answer
        return gate

    def texts(self):
        return [effect["text"] for effect in self.effects]

    def _held(self, text, moment):
        if gate := self._holds.pop((text, moment), None):
            gate.hold()
        return gate is not None and not gate.answers

    def handle(self, exchange):
        if exchange.command == "GET":
            marker = parse_qs(urlsplit(exchange.path).query)["marker"][0]
            return exchange.reply([effect for effect in self.effects if effect["marker"] == marker])
        request, key = exchange.json(), exchange.headers.get("Idempotency-Key")
        self.requests.append(request)
        if self._held(request["text"], "before"):
            return None
        with self._lock:
            effect = next((effect for effect in self.effects if key and effect["key"] == key), None)
            if effect is None:
                self.effects.append(effect := {"id": len(self.effects) + 1, "key": key, **request})
        return None if self._held(request["text"], "after") else exchange.reply(effect)
