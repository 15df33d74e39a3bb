"""The versioned, hash-chained envelope around an event's body."""

import hashlib
from datetime import MAXYEAR, MINYEAR, datetime
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.events import BODIES, Body
from deadreckon.schemas.values import Clock, Count, Value

FORMAT_VERSION = 1


class Envelope(Value, frozen=True, kw_only=True):
    v: int
    task: str
    n: Count
    id: str
    type: str
    time: Annotated[datetime, Meta(tz=True)]
    actor: str
    request: str | None = None
    """The id of the command that caused this event."""
    clock: Clock | None = None
    """On the events that a contract's times may depend on."""
    prev: str
    """SHA-256 of the previous event's stored bytes; empty for the first."""
    body: Raw


class Event(Struct, frozen=True):
    """A stored event. `body` is None if a later release wrote it."""

    envelope: Envelope
    body: Body | None
    data: bytes

    @property
    def at(self) -> float:
        return self.envelope.time.timestamp()


class Unreadable(ValueError):
    """These bytes are not an event."""


_ENVELOPE = msgspec.json.Decoder(Envelope)
_DECODERS = {name: msgspec.json.Decoder(kind) for name, kind in BODIES.items()}


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def decode(data: bytes) -> Event:
    try:
        envelope = _ENVELOPE.decode(data)
        decoder = _DECODERS.get(envelope.type) if envelope.v == FORMAT_VERSION else None
        body = decoder.decode(envelope.body) if decoder else None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise Unreadable(str(error)) from error
    for time in (envelope.time, *_times(body)):
        if time.year in (MINYEAR, MAXYEAR):  # in another zone it may be no date at all
            raise Unreadable(f"the time {time.isoformat()} is out of range")
    return Event(envelope, body, data)


def _times(body: Body | None) -> list[datetime]:
    match body:
        case (
            ev.TaskHeld(since=time)
            | ev.ModelUnavailable(until=time)
            | ev.LookupFinished(started=time)
            | ev.ApprovalGranted(expires=time)
            | ev.ScheduleAdded(after=time)
            | ev.WaitStarted(until=datetime() as time)
            | ev.LeaseReleased(unloaded=ev.Unloaded(until=datetime() as time))
        ):
            return [time]
        case ev.ScheduleFired() | ev.ScheduleSkipped() | ev.TaskSubmitted() if body.occasion is not None:
            return [body.occasion.due]
        case ev.HistoryInherited(operations=given):
            return [time for op in given for time in (op.intended, op.changed, *(each.started for each in op.attempts))]
    return []


def seal(
    body: Body,
    *,
    task: str,
    n: int,
    event_id: str,
    time: datetime,
    actor: str,
    prev: str,
    request: str | None = None,
    clock: Clock | None = None,
) -> Event:
    """Encode an event and decode it again, since msgspec can write what it cannot read."""
    envelope = Envelope(
        v=FORMAT_VERSION,
        task=task,
        n=n,
        id=event_id,
        type=body.TYPE,
        time=time,
        actor=actor,
        request=request,
        clock=clock,
        prev=prev,
        body=Raw(msgspec.json.encode(body)),
    )
    data = msgspec.json.encode(envelope)
    if len(data) > limits.EVENT_BYTES:
        raise Unreadable(f"a {body.TYPE} event of {len(data)} bytes is past the limit of {limits.EVENT_BYTES}")
    return decode(data)
