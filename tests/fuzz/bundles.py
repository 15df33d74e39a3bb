"""A verifier gives a verdict or refuses the file, and only what the key signed passes.

An input is a log to sign, as for the events target, or else a bundle. A bundle is verified as it is, and once more with
each signature made anew, as someone with a key of their own could.
"""

import functools
from contextlib import suppress

import msgspec

from deadreckon.projections.audit.verification import NotABundle
from deadreckon.schemas import bundle, envelope
from deadreckon.services.control import audit_signing
from fuzz import events, mutation
from support.bundles import KEY, PUBLIC, START, signed, verify


def _with_a_value(messages):
    index = audit_signing.Index()
    index.add(messages)
    listed = bundle.Listed("a" * 64, 10, envelope.digest(b"receipt"))
    lines = [*map(bundle.message_line, messages), *bundle.value_lines(listed.id, b"receipt")]
    return index.sign(KEY, bundle.Header("t", PUBLIC, "host", START, "ann", 1), [listed]) + b"".join(lines)


@functools.cache
def _genuine():
    work, *_, erased = map(events.stored, events.seeds()[:7])
    return [_with_a_value(work[:10]), signed(erased)]


def seeds():
    return [*_genuine(), *events.seeds()]


def mutate(data, random):
    if not data.startswith(bundle.FIRST_LINE):
        return events.mutate(data, random)
    lines = data.split(b"\n")
    at = random.randrange(len(lines))
    start, brace, rest = lines[at].partition(b"{")
    if not brace or random.random() < 0.3:
        lines[at : at + 1] = random.choices(lines, k=random.randrange(3))
    else:
        with suppress(ValueError):
            content = msgspec.json.decode(brace + rest)
            mutation.change(content, random, events.EXTREMES)
            lines[at] = start + msgspec.json.encode(content)
    return b"\n".join(lines)


def _resigned(data):
    lines, header_signature = [], ""
    for line in data.splitlines(keepends=True):
        if isinstance(record := bundle.parse_line(line.rstrip(b"\r\n")), bundle.Signed):
            signature = KEY.sign(bundle.signed_bytes(record.kind, record.content, header_signature)).hex()
            line = bundle.signed_line(record._replace(signature=signature))
            header_signature = header_signature or signature
        lines.append(line)
    return b"".join(lines)


def _content(data):
    records = [bundle.parse_line(line.rstrip(b"\r")) for line in data.split(b"\n")]
    parts = b"".join(record.data for record in records if isinstance(record, bundle.Part))
    return [record for record in records if isinstance(record, bytes)], parts


def _verdict(data):
    with suppress(NotABundle):
        msgspec.json.encode(verdict := verify(data, PUBLIC))
        return verdict
    return None


def check(data):
    if not data.startswith(bundle.FIRST_LINE):
        return _verdict(signed(events.stored(data)))
    if (verdict := _verdict(data)) is not None and verdict.ok:
        assert _content(data) in map(_content, _genuine()), "an altered bundle passed"
    return _verdict(_resigned(data))
