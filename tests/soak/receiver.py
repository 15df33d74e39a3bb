"""The soak's outside service. For a command it has no keys: each request that reaches it in time takes effect."""

import time

from soak.tools import FRESH_SECONDS
from support.service import Service


class Receiver(Service):
    request_queue_size = 128

    def __init__(self):
        super().__init__()
        self._ambush = self.ambushed = None

    def lay_ambush(self):
        """The next write of a command takes effect and is not answered yet. `ambushed` then names it."""
        self._ambush = self.new_gate()

    def end_ambush(self):
        with self._lock:
            gate, self._ambush, self.ambushed = self._ambush, None, None
        if gate:
            gate.open()

    def handle(self, exchange):
        if exchange.command == "POST" and not exchange.body:  # its sender was killed between headers and body
            return None
        if exchange.path.startswith("/notes/"):
            return self._take_note(exchange, exchange.path.removeprefix("/notes/"))
        if exchange.command == "POST" and exchange.json()["expires"] < time.time():
            return exchange.reply("too old", 503)
        return super().handle(exchange)

    def _take_note(self, exchange, text):
        if float(exchange.headers["Sent"]) + FRESH_SECONDS < time.time():
            return exchange.reply("too old", 503)
        with self._lock:
            self.effects.append({"key": None, "text": text, "marker": text, "at": time.time()})
            gate = None if self.ambushed else self._ambush
            self.ambushed = text if gate else self.ambushed
        if gate:
            gate.hold()
        return exchange.reply("noted", 201)
