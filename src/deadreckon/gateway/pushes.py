"""What Git's smart HTTP protocol says of refs."""

import re
from collections.abc import Iterator

from deadreckon.gateway.messages import Request
from deadreckon.schemas.gateway import Ref

WHOLE_PACK = "the pack"
LIST_BYTES = 8 * 1024 * 1024
"""The most that is read of a list of refs or of a report on them."""
_ID = rb"([0-9a-f]{40}|[0-9a-f]{64})"


def _packets(data: bytes) -> Iterator[bytes | None]:
    """None stands for a flush packet, which ends a list."""
    at = 0
    while re.fullmatch(rb"[0-9a-fA-F]{4}", digits := data[at : at + 4]) and at + int(digits, 16) <= len(data):
        length = max(4, int(digits, 16))
        yield None if digits == b"0000" else data[at + 4 : at + length]
        at += length


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def pushed_refs(body: bytes) -> tuple[Ref, ...]:
    """Empty unless the whole list is there."""
    refs: list[Ref] = []
    for packet in _packets(body):
        if packet is None:
            return tuple(refs)
        if update := re.match(rb"%s %s ([^\0\n]+)" % (_ID, _ID), packet):
            refs.append(Ref(_text(update[3]), _text(update[1]), _text(update[2])))
    return ()


def push_path_advertised_by(request: Request) -> str | None:
    asks = request.method == "GET" and b"service=git-receive-pack" in request.query.split(b"&")
    repository, found, rest = request.path.rpartition("/info/refs")
    return f"{repository}/git-receive-pack" if asks and found and not rest else None


def advertised_refs(body: bytes) -> dict[str, str] | None:
    """None unless the whole list is there, since a ref that it lacks is taken not to exist."""
    packets = list(_packets(body))
    if len(packets) < 3 or packets[-1] is not None or not (packets[0] or b"").startswith(b"# service=git-receive-pack"):
        return None
    lines = [re.match(rb"%s ([^\0\n]+)" % _ID, packet) for packet in packets if packet]
    if not any(lines):
        return None
    return {_text(line[2]): _text(line[1]) for line in lines if line and line[2].startswith(b"refs/")}


def rejections(body: bytes) -> list[str] | None:
    """What the server's report on a push refuses. None if there is no whole report."""
    packets = list(_packets(body))
    if packets and (packets[0] or b"")[:1] in (b"\1", b"\2", b"\3"):  # in bands, of which the first has the report
        packets = list(_packets(b"".join(packet[1:] for packet in packets if packet and packet[0] == 1)))
    lines = [_text(packet).strip() for packet in packets if packet]
    if None not in packets or not lines or not lines[0].startswith("unpack "):
        return None
    refused = ["{} ({})".format(*line[3:].partition(" ")[::2]) for line in lines if line.startswith("ng ")]
    return refused or ([] if lines[0] == "unpack ok" else [WHOLE_PACK])
