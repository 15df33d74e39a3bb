"""A receiver of webhooks on loopback."""

from standardwebhooks import Webhook

from support.http_server import Gate, Server


class Receiver(Server):
    def __init__(self, port=0, held=False):
        self.requests, self.status, self.headers, self.gate = [], 200, {}, Gate() if held else None
        super().__init__(port)

    def handle(self, exchange):
        self.requests.append((dict(exchange.headers), exchange.body))
        if self.gate is not None:
            self.gate.hold()
        exchange.reply({}, self.status, self.headers)

    def verified(self, secret_file):
        """Each request's id and body, as the standard's own library reads them."""
        library = Webhook(secret_file.read_text().strip())
        return [(headers["webhook-id"], library.verify(body, headers)) for headers, body in self.requests]
