"""Values small enough for an event stay in it; the rest go to the repository and leave an excerpt."""

import re
from typing import Any, Literal

import msgspec

from deadreckon.schemas import limits
from deadreckon.schemas.values import Blob, Payload
from deadreckon.storage.jsonable import as_text
from deadreckon.storage.repository import Repository

_BLOB_REFERENCE = re.compile(rb'"blob":\{"id":"([0-9a-f]{64})"')


def blobs_named_in(data: bytes) -> set[str]:
    """From the stored bytes, so that no kind of event can be overlooked."""
    return {match.decode() for match in _BLOB_REFERENCE.findall(data)}


def excerpt(data: bytes, limit: int = limits.EXCERPT_BYTES) -> str:
    if len(data) <= limit:
        return as_text(data)
    head, tail = data[: limit // 2], data[-(limit // 2) :]
    return f"{as_text(head)}\n[... {len(data) - len(head) - len(tail)} bytes left out ...]\n{as_text(tail)}"


def inline(value: Any, limit: int = limits.INLINE_BYTES) -> Payload | None:
    """The payload, if it needs no store. `value` is JSON or bytes."""
    if isinstance(value, bytes):
        if len(value) > limit or as_text(value).encode() != value:
            return None
        value = value.decode()
    return Payload(value) if len(msgspec.json.encode(value)) <= limit else None


def _serialized(value: Any) -> tuple[bytes, Literal["json", "bytes"]]:
    if isinstance(value, bytes):
        return value, "bytes"
    return (value.encode(), "bytes") if isinstance(value, str) else (msgspec.json.encode(value), "json")


def bounded(value: Any, limit: int = limits.INLINE_BYTES) -> Payload:
    """As much of the value as an event can hold, for when the store is out of order."""
    return inline(value, limit) or Payload(excerpt(_serialized(value)[0], limit // 2))


def spill(repository: Repository, value: Any, limit: int = limits.INLINE_BYTES) -> Payload:
    data, kind = _serialized(value)
    if len(data) > limits.VALUE_BYTES:
        data, kind = excerpt(data, limits.VALUE_BYTES).encode(), "bytes"
    return Payload(excerpt(data, limit // 2), Blob(repository.put_blob(data), len(data), kind))


def whole(repository: Repository, blob: Blob) -> Any:
    data = repository.get_blob(blob.id)
    return msgspec.json.decode(data) if blob.kind == "json" else data.decode(errors="backslashreplace")
