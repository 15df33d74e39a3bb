"""The reply that a command which starts anew gets from the ledger, in place of the server's."""

import hashlib
import json
from email.message import Message
from http.client import responses

from msgspec.structs import replace

from deadreckon.projections.decide import replays
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.views import traffic
from deadreckon.schemas.gateway import Answered, Sending
from deadreckon.schemas.values import Payload
from deadreckon.services.executor.lease import Lease

_JSON = b"Content-Type: application/json\r\n"


def _message(status: int, headers: bytes, body: bytes, *, breaks_off: bool = False) -> bytes:
    start = f"HTTP/1.1 {status} {responses.get(status, 'Status')}\r\n".encode()
    length = b"Content-Length: %d\r\nConnection: close\r\n\r\n" % (len(body) + breaks_off)
    return start + headers + length + body


def without_boundary(request: Sending) -> Sending:
    """A client makes up a form's boundary each time, so it must not count in the digest."""
    headers = Message()
    headers["Content-Type"] = request.content_type
    if request.body is None or not (boundary := headers.get_boundary()):
        return request
    parts = request.body.split(f"--{boundary}".encode("latin-1", "replace"))
    return replace(request, digest=hashlib.sha256(repr((request.query, parts)).encode()).hexdigest())


def to_keep(lease: Lease, answer: Answered) -> bytes:
    """Empty unless it can be given again just as it came."""
    if answer.status is None or not answer.is_whole or answer.broke_off:
        return b""
    message = _message(answer.status, answer.headers, answer.reply)
    return message if lease.context.log.mask.value(message) == message else b""


async def reply_of(lease: Lease, op: Operation) -> bytes:
    async def stored(payload: Payload) -> bytes:
        return await lease.context.unpack_bytes(lease.state.id, payload)

    if (blob := replays.kept_reply(op)) is not None:
        return await stored(Payload(blob=blob))
    if (status := traffic.status(op)) is not None or op.receipt is None:
        # A client must not take a body that we lack for an empty one.
        return _message(status or 502, b"", b"", breaks_off=status is None or status < 400)
    if op.receipt.blob is not None:
        return _message(200, _JSON, await stored(op.receipt))
    is_given = op.resolved_by is not None and not op.by_word_alone
    return _message(200, _JSON, json.dumps(op.receipt.value if is_given else {}).encode())
