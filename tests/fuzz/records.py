"""What other programs, or a crash, leave for us to read: marks, a service's times, and an agent's conversation."""

import json
import math
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from deadreckon.adapters.wrap import conversation
from deadreckon.adapters.wrap.codex import Codex
from deadreckon.adapters.wrap.pi import Pi
from deadreckon.log import marks
from deadreckon.projections.decide import listings
from deadreckon.schemas.gateway import Address, Sending
from deadreckon.services.executor.replayed_replies import without_boundary
from fuzz import mutation, parsers

WORDS = (b"\n", b"9" * 12, b"+23:59", b"Z", b".", b"-", b"null", b"[]", b"{}", b'"', b"\xff", b"--", b";", b"=", b"*")
EXTREMES = (*mutation.NUMBERS, None, True, "", "text", "exited with code 137", [], [[]], [{}], {}, {"type": "text"})
MARKS = [marks.Mark(0, n, n, "ab" * 8) for n in (1, 2, 3)]
AGENTS = Pi(["pi", "-p", "go"], Path("/")), Codex(["codex", "exec", "go"], Path("/"))


def torn_marks(data):
    found = list(marks._parsed(data + marks._line(MARKS[2])))
    assert found[-1:] == MARKS[2:], "a torn line spoilt the next"
    assert all(each in MARKS for each in found), "a mark was made up"
    return found


def timestamp(data):
    span = listings._span(text := data.decode(errors="replace"))
    assert span is None or (math.isfinite(span[1]) and span[0] < span[1]), "it is no span"
    with suppress(ValueError, OverflowError):
        if span and not text.replace(".", "").isdecimal() and (time := datetime.fromisoformat(text)).tzinfo:
            assert span[0] <= time.timestamp() < span[1], "the moment is outside its span"
    return span


def conversation_line(data):
    entries = list(conversation._entries(data.splitlines()))
    readers = [read for agent in AGENTS for read in (agent.answer_in, agent.result_in, agent.failure_in)]
    found = [read(entry) for entry in entries for read in readers]
    assert all(isinstance(each, str | None) for each in found), "it is no text"
    return any(found)


def form(data):
    """The first line is the content type."""
    content_type, _, body = data.partition(b"\n")

    def digest(body):
        sent = Sending(Address("a.test:80"), "http", "POST", "/", repr(body), 0, None, (), b"", body)
        return without_boundary(replace(sent, content_type=content_type.decode("latin-1"))).digest

    assert digest(body) != digest(body + b"x"), "two forms count as one"
    return digest(body)


_SAID = [{"type": "text", "text": "done\nCommand timed out"}]
_LINES = (
    {"type": "message", "message": {"role": "assistant", "content": _SAID, "stopReason": "error"}},
    {"type": "message", "message": {"role": "toolResult", "isError": True, "content": _SAID}},
    {"type": "response_item", "payload": {"role": "assistant", "content": _SAID}},
    {"type": "response_item", "payload": {"call_id": "1", "output": "Process exited with code 124\nOutput:"}},
)
EXAMPLES = {
    torn_marks: [b"".join(map(marks._line, MARKS[:2]))],
    timestamp: [b"2026-01-02T03:04:05.6+01:00", b"1767323045123", b"Fri, 02 Jan 2026 03:04:05 GMT", b"2026-01-02"],
    conversation_line: [json.dumps(line).encode() for line in _LINES],
    form: [b'multipart/form-data; boundary="b"\n--b\r\n\r\none\r\n--b--\r\n'],
}


def seeds():
    return parsers.named(EXAMPLES)


def mutate(data, random):
    name, _, rest = data.partition(b"\n")
    if name == b"conversation_line" and random.random() < 0.7:
        with suppress(ValueError, RecursionError):
            mutation.change(document := json.loads(rest), random, EXTREMES)
            return name + b"\n" + json.dumps(document).encode()
    return mutation.edit(data, random, WORDS)


def check(data):
    return parsers.run(EXAMPLES, data)
