"""The event stream on JetStream, in plain requests."""

import base64
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from deadreckon.errors import DeadreckonError, Unavailable
from deadreckon.host.nats_server import is_new_enough
from deadreckon.runtime.nats_bus import NatsBus
from deadreckon.runtime.ports import Conflict, LogRefused, Message, NoResponders, Stored
from deadreckon.schemas import subjects
from deadreckon.schemas.subjects import EVERY, STREAM

_TIMEOUT_SECONDS = 10.0
_PAGE_BYTES = 8 * 1024 * 1024
# Exactly so: the server ignores this header in any other case, and then appends unguarded.
_GUARD_HEADER = "Nats-Expected-Last-Subject-Sequence"

_NO_STREAM = 10059
_NO_MESSAGE = 10037
_CONFLICTS = (10071, 10164)

_CONFIG: dict[str, Any] = {
    "name": STREAM,
    "subjects": [subjects.events(EVERY)],
    "storage": "file",
    "retention": "limits",
    "discard": "new",
    "allow_direct": True,
    "deny_delete": True,
    "deny_purge": True,
    "republish": {"src": subjects.events(EVERY), "dest": subjects.committed("{{wildcard(1)}}")},
}
_REQUIRED = ("subjects", "storage", "retention", "discard", "allow_direct")
_FORBIDDEN = ("max_age", "allow_rollup_hdrs", "allow_msg_ttl", "allow_msg_schedules")


def _unsafe_settings(config: dict[str, Any]) -> list[str]:
    """Settings with which the server could drop or hide events."""
    wrong = [f"{name} must be {_CONFIG[name]}" for name in _REQUIRED if config.get(name) != _CONFIG[name]]
    wrong += [f"{name} must be off" for name in _FORBIDDEN if config.get(name)]
    if config.get("max_msgs_per_subject", -1) > 0:
        wrong.append("max_msgs_per_subject must be off")
    if config.get("persist_mode") == "async":
        wrong.append("persist_mode must not be async")
    if config.get("republish", {}).get("dest") != _CONFIG["republish"]["dest"]:
        wrong.append(f"republish must be {_CONFIG['republish']}")
    return wrong


def _stored(message: Message, previous: int | None = None) -> Stored:
    task = subjects.last_token(message.headers["Nats-Subject"])
    return Stored(task, int(message.headers["Nats-Sequence"]), message.data, previous)


class JetStream:
    def __init__(self, bus: NatsBus) -> None:
        self._bus = bus

    async def _api(self, endpoint: str, request: object = None, expect: tuple[int, ...] = ()) -> dict[str, Any]:
        data = b"" if request is None else msgspec.json.encode(request)
        reply: dict[str, Any] = msgspec.json.decode(
            await self._bus.request(f"$JS.API.{endpoint}", data, _TIMEOUT_SECONDS)
        )
        if "error" in reply and reply["error"].get("err_code") not in expect:
            raise LogRefused(f"the NATS server refused {endpoint}: {reply['error'].get('description')}")
        return reply

    async def prepare(self) -> None:
        """Create the stream if there is none, and refuse one that could lose events."""
        if not is_new_enough(self._bus.server_version):
            raise DeadreckonError(
                f"the NATS server is version {self._bus.server_version}. Upgrade it to 2.14.4 or later."
            )
        try:
            info = await self._api(f"STREAM.INFO.{STREAM}", expect=(_NO_STREAM,))
        except NoResponders:
            raise Unavailable("the NATS server has JetStream off. Turn it on, with sync_interval: always.") from None
        if "error" in info:
            info = await self._api(f"STREAM.CREATE.{STREAM}", _CONFIG)
        if wrong := _unsafe_settings(info["config"]):
            raise DeadreckonError(f"the stream {STREAM} could lose events: {'; '.join(wrong)}. Change its settings.")

    async def append(self, task: str, data: bytes, event_type: str, expected: int) -> int:
        headers = {_GUARD_HEADER: str(expected), subjects.TYPE_HEADER: event_type}
        ack = msgspec.json.decode(
            (await self._bus.exchange(subjects.events(task), data, _TIMEOUT_SECONDS, headers)).data
        )
        if (error := ack.get("error")) is None:
            return int(ack["seq"])
        if error.get("err_code") in _CONFLICTS:
            raise Conflict
        raise LogRefused(f"the NATS server cannot store events: {error.get('description')}. Make room on its disk.")

    async def read(self, task: str | None, after: int, limit: int = 4096) -> list[Stored]:
        request = {
            "seq": after + 1,
            "next_by_subj": subjects.events(task or EVERY),
            "batch": limit,
            "max_bytes": _PAGE_BYTES,
        }
        *page, end = await self._bus.gather(
            f"$JS.API.DIRECT.GET.{STREAM}",
            msgspec.json.encode(request),
            3 * _TIMEOUT_SECONDS,
            is_last=lambda message: "Nats-Sequence" not in message.headers,
        )
        if end.headers.get("Status") not in ("204", "404"):
            raise Unavailable(f"the stream {STREAM} cannot be read just now: {dict(end.headers)}")
        return [_stored(message) for message in page]

    async def last(self, task: str | None) -> Stored | None:
        request = {"last_by_subj": subjects.events(task or EVERY)}
        reply = await self._api(f"STREAM.MSG.GET.{STREAM}", request, expect=(_NO_MESSAGE,))
        if (message := reply.get("message")) is None:
            return None
        return Stored(
            subjects.last_token(message["subject"]), message["seq"], base64.b64decode(message.get("data", ""))
        )

    async def tasks(self) -> list[str]:
        found: list[str] = []
        while True:
            request = {"subjects_filter": subjects.events(EVERY), "offset": len(found)}
            info = await self._api(f"STREAM.INFO.{STREAM}", request)
            page = info["state"].get("subjects") or {}
            found += map(subjects.last_token, page)
            if not page or len(found) >= info.get("total", 0):
                return [task for task in found if subjects.is_name(task)]

    @asynccontextmanager
    async def deliveries(self, task: str | None) -> AsyncIterator[AsyncIterator[Stored]]:
        async def stored(messages: AsyncIterator[Message]) -> AsyncIterator[Stored]:
            async for message in messages:
                if message.headers.keys() >= {"Nats-Subject", "Nats-Sequence", "Nats-Last-Sequence"}:
                    yield _stored(message, int(message.headers["Nats-Last-Sequence"]))

        async with self._bus.subscribe(subjects.committed(task or EVERY)) as messages:
            yield stored(messages)
