"""The service that frozen commands write to.

A ledger names its host and port, and a test cannot count on a port. So it is the commands' HTTP proxy, on loopback, and
answers for a reserved name.
"""

import json

from support.http_server import Server

HOST = "shop.test"


def url(task, text):
    return f"http://{HOST}/{task}/{text}"


class Shop(Server):
    """It adds each write to the file `outside`, and gives no answer to the text `lost`."""

    def __init__(self, outside):
        super().__init__()
        self._outside, self._held = outside, {}
        self.variables = dict.fromkeys(("http_proxy", "HTTP_PROXY"), self.url) | {"no_proxy": "127.0.0.1"}

    def hold(self, text):
        gate = self._held[text] = self.new_gate()
        return gate

    def handle(self, exchange):
        task, text = exchange.path.split("/")[-2:]
        if exchange.command == "POST":
            with self._outside.open("a") as outside:
                print(json.dumps({"task": task, "key": None, "text": text}), file=outside)
        if text in self._held:
            self._held[text].hold()
        elif text != "lost":
            exchange.reply({"posted": text})
