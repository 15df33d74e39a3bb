"""The audit bundle: a text file of lines, each a word and its content. See docs/reference/audit-format.md."""

import base64
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from deadreckon.schemas import limits
from deadreckon.schemas.values import Count, Image, Name, Payload, Value

VERSION = 1
FIRST_LINE = b"deadreckon-audit %d" % VERSION
TREE_VERSION = 2
TREE_LINE = b"deadreckon-audit %d" % TREE_VERSION
"""Begins a file of several bundles: a task's, and then those of the tasks below it."""
KEY_PREFIX = "ed25519:"

Digest = Annotated[str, Meta(pattern="^[0-9a-f]{64}$(?!\\n)")]
Signature = Annotated[str, Meta(pattern="^[0-9a-f]{128}$(?!\\n)")]
Label = Annotated[str, Meta(max_length=256)]

_PART_BYTES = 48 * limits.KIB
_ONE_LINE = re.compile(rb"\{[^\x00-\x1f]*\}")
_SIGNED = re.compile(rb"(header|entry|listed) ([0-9a-f]{128}) (\{.{0,8192}\})")
_PART = re.compile(rb"value ([0-9a-f]{64}) (.*)")


class Header(Value, frozen=True):
    task: Name
    key: Annotated[str, Meta(pattern=f"^{KEY_PREFIX}[0-9a-f]{{64}}$(?!\\n)")]
    signer: Label
    """The host of the control that signed."""
    exported: Annotated[datetime, Meta(tz=True)]
    by: Label
    values: Annotated[int, Meta(ge=0, le=limits.BUNDLE_RECORDS)]
    under: Signature | None = None
    """That of its parent's header, which ties it to this export of the tree."""


class Attestation(Value, frozen=True):
    """Vouches for one stored message. Each is signed alone, so that a forgery shows where it begins."""

    place: Count
    of: Count
    sha256: Digest
    n: Count | None = None
    """With `id` and `type`, from its envelope, if it has one."""
    id: Label | None = None
    type: Label | None = None


class Listed(Value, frozen=True):
    """Vouches for a value that event `n` refers to."""

    id: Digest
    n: Count
    sha256: Digest | None
    """None if the store had lost it."""


class Signed(NamedTuple):
    kind: str
    signature: str
    content: bytes


class Part(NamedTuple):
    """Of a value."""

    id: str
    data: bytes


def signed_bytes(kind: str, content: bytes, header_signature: str) -> bytes:
    """What a signature is over. The header's signature ties each later line to this one export."""
    return b"\n".join((FIRST_LINE, header_signature.encode(), kind.encode(), content))


def signed_line(signed: Signed) -> bytes:
    return b"%s %s %s\n" % (signed.kind.encode(), signed.signature.encode(), signed.content)


def header_signature(index: bytes) -> str:
    return index.split(b"\n", 2)[1].split(b" ", 2)[1].decode()


def message_line(data: bytes) -> bytes:
    readable = _ONE_LINE.fullmatch(data) and data.decode(errors="ignore").encode() == data
    return b"event %s\n" % data if readable else b"base64 %s\n" % base64.b64encode(data)


def value_lines(blob_id: str, data: bytes) -> Iterator[bytes]:
    for start in range(0, max(1, len(data)), _PART_BYTES):
        yield b"value %s %s\n" % (blob_id.encode(), base64.b64encode(data[start : start + _PART_BYTES]))


def parse_line(line: bytes) -> Signed | Part | bytes | None:
    """What a line without its ending holds: bytes are a stored message. None if it is no line of a bundle."""
    word, _, rest = line.partition(b" ")
    try:
        if word == b"event":
            return rest
        if word == b"base64":
            return base64.b64decode(rest, validate=True)
        if match := _PART.fullmatch(line):
            return Part(match[1].decode(), base64.b64decode(match[2], validate=True))
    except ValueError:
        return None
    match = _SIGNED.fullmatch(line)
    return Signed(match[1].decode(), match[2].decode(), match[3]) if match else None


def references(part: object) -> Iterator[str]:
    """The ids of the values that an event's body keeps in the store. Replies to commands are never exported."""
    inner: Iterable[object] = ()
    part = part.without_reply if isinstance(part, Payload) else part
    if isinstance(part, Payload | Image):
        if part.blob is not None and re.fullmatch("[0-9a-f]{64}", part.blob.id):
            yield part.blob.id
    elif isinstance(part, Value):
        inner = msgspec.structs.astuple(part)
    elif isinstance(part, tuple):
        inner = part
    for each in inner:
        yield from references(each)
