"""Logs written by hand, and bundles of them that are properly signed."""

import io
from datetime import UTC, datetime, timedelta

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from deadreckon.client import audit
from deadreckon.client.control import ControlClient
from deadreckon.projections.audit import promises, verification
from deadreckon.runtime.bundles import write
from deadreckon.schemas import bundle, envelope
from deadreckon.services.control import audit_signing

KEY, OTHER_KEY = (Ed25519PrivateKey.from_private_bytes(bytes([seed]) * 32) for seed in (1, 2))
PUBLIC = audit_signing.public_key(KEY)
START = datetime(2030, 1, 1, tzinfo=UTC)


def chained(*bodies, after=None, n=None):
    """Stored bytes, an event a minute. A pair is an actor and a body."""
    messages, prev = [], envelope.digest(after) if after else ""
    first = n or (envelope.decode(after).envelope.n + 1 if after else 1)
    for n, body in enumerate(bodies, first):
        actor, body = body if isinstance(body, tuple) else ("ann", body)
        time = START + timedelta(minutes=n)
        messages.append(envelope.seal(body, task="t", n=n, event_id=f"e{n}", time=time, actor=actor, prev=prev).data)
        prev = envelope.digest(messages[-1])
    return messages


def rechained(messages):
    """As a forger would: positions and hashes made to fit."""
    redone = []
    for n, event in enumerate(map(envelope.decode, messages), 1):
        old, prev = event.envelope, envelope.digest(redone[-1]) if redone else ""
        kept = {"task": old.task, "event_id": old.id, "time": old.time, "actor": old.actor, "request": old.request}
        redone.append(envelope.seal(event.body, n=n, prev=prev, **kept).data)
    return redone


def signed(messages, key=KEY, by="ann"):
    index = audit_signing.Index()
    index.add(messages)
    header = bundle.Header("t", audit_signing.public_key(key), "host", START, by, 0)
    return index.sign(key, header, []) + b"".join(map(bundle.message_line, messages))


def verify(data, *keys):
    return verification.verify(io.BytesIO(data).readline, keys)


def problems(data, *keys):
    verdict = verify(data, *keys)
    assert verdict.ok == (not verdict.problems)
    return [(problem.kind, problem.n) for problem in verdict.problems]


async def export(bench, task="t", client=None):
    file = io.BytesIO()
    client = client or ControlClient(bench.user.context)
    await write(client.context, audit.signer(client), task, file)
    return file.getvalue()


def breaches(events):
    checker = promises.Checker()
    for event in events:
        checker.see(event)
    return checker.breaches
