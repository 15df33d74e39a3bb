"""A mail server on loopback that keeps what it accepts."""

import email.policy
from contextlib import contextmanager

from aiosmtpd.controller import Controller

from support.ports import free_ports


class Mailbox:
    def __init__(self):
        self.mails, self.drops = [], False

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody"):
            return "550 no such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if b"spam" in envelope.content:
            return "554 no thanks"
        self.mails.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        if self.drops:
            server.transport.abort()
        return "250 queued"


@contextmanager
def mail_server():
    mailbox = Mailbox()
    (mailbox.port,) = free_ports(1)
    controller = Controller(mailbox, hostname="127.0.0.1", port=mailbox.port, ready_timeout=60)
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()
