"""The event stream on JetStream, in plain requests."""

import asyncio
import base64
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from deadreckon import fault_points
from deadreckon.bus.nats_bus import NatsBus
from deadreckon.bus.ports import Conflict, LogRefused, Message, NoAnswer, NoResponders, Stored
from deadreckon.concurrency.backoff import Backoff
from deadreckon.errors import DeadreckonError, Forbidden, Unavailable, UsageError
from deadreckon.host.nats_server import is_new_enough
from deadreckon.log.group_commit import Append, GroupCommit, StoreOne
from deadreckon.log.marks import Marks
from deadreckon.schemas import subjects
from deadreckon.schemas.subjects import EVERY, STREAM

# A request to a leader that has just died gets no answer, and its successor is there in a few seconds.
_TIMEOUT_SECONDS = 3.0
_CREATE_SECONDS = 10.0
# The server drops a connection for which 64 MiB wait, and the answers to our pings wait behind them. A page may run
# over by one event.
_PAGE_BYTES = 2 * 1024 * 1024
_PAGES_AT_ONCE = 8
_LASTS_AT_ONCE = 16
# Exactly so: the server ignores this header in any other case, and then appends unguarded.
_GUARD_HEADER = "Nats-Expected-Last-Subject-Sequence"

_NO_STREAM = 10059
NO_MESSAGE = 10037
_NOT_IN_THIS_ACCOUNT = 10039
_NOT_DELETED = 10057
_NO_SEQUENCE = 10043
UNAVAILABLE = 10008
_BETWEEN_LEADERS = (10005, UNAVAILABLE, 10009, 10118)
_CONFLICTS = (10071, 10158, 10164)

CONFIG: dict[str, Any] = {
    "name": STREAM,
    "subjects": [subjects.events(EVERY)],
    "storage": "file",
    "retention": "limits",
    "discard": "new",
    "allow_direct": True,
    "allow_atomic": True,
    "deny_purge": True,
    "republish": {"src": subjects.events(EVERY), "dest": subjects.committed("{{wildcard(1)}}")},
}
_REQUIRED = ("subjects", "storage", "retention", "discard", "allow_direct")
_FORBIDDEN = ("max_age", "allow_rollup_hdrs", "allow_msg_ttl", "allow_msg_schedules")


def _unsafe_settings(config: dict[str, Any]) -> list[str]:
    """Settings with which the server could drop or hide events."""
    wrong = [f"{name} must be {CONFIG[name]}" for name in _REQUIRED if config.get(name) != CONFIG[name]]
    wrong += [f"{name} must be off" for name in _FORBIDDEN if config.get(name)]
    if config.get("max_msgs_per_subject", -1) > 0:
        wrong.append("max_msgs_per_subject must be off")
    if config.get("persist_mode") == "async":
        wrong.append("persist_mode must not be async")
    if config.get("republish", {}).get("dest") != CONFIG["republish"]["dest"]:
        wrong.append(f"republish must be {CONFIG['republish']}")
    return wrong


def _headers(append: Append) -> dict[str, str]:
    return {_GUARD_HEADER: str(append.expected), subjects.TYPE_HEADER: append.event_type}


def _stored(message: Message, previous: int | None = None) -> Stored:
    task = subjects.last_token(message.headers["Nats-Subject"])
    return Stored(task, int(message.headers["Nats-Sequence"]), message.data, previous)


class JetStream:
    def __init__(self, bus: NatsBus, marks: Marks | None = None) -> None:
        self._bus, self.marks = bus, marks
        self._imported = False
        self._page_timeout = Backoff(_TIMEOUT_SECONDS, 20 * _TIMEOUT_SECONDS)
        self._store: StoreOne = self._store_one
        self._pages, self._lasts = asyncio.Semaphore(_PAGES_AT_ONCE), asyncio.Semaphore(_LASTS_AT_ONCE)

    @property
    def shows_all(self) -> bool:
        return self._bus.feeds is None

    async def _api(self, endpoint: str, request: object = None, expect: tuple[int, ...] = ()) -> dict[str, Any]:
        data = b"" if request is None else msgspec.json.encode(request)
        timeout = _CREATE_SECONDS if endpoint == "STREAM.CREATE" else _TIMEOUT_SECONDS
        subject = subjects.stream_api(endpoint, imported=self._imported)
        reply: dict[str, Any] = msgspec.json.decode(await self._bus.request(subject, data, timeout))
        if (error := reply.get("error")) is not None and error.get("err_code") not in expect:
            kind = Unavailable if error.get("err_code") in _BETWEEN_LEADERS else LogRefused
            raise kind(f"the NATS server refused {endpoint}: {error.get('description')}.")
        return reply

    async def prepare(self, replicas: int = 1) -> None:
        """Create the stream if there is none, and refuse one that could lose events."""
        if not is_new_enough(version := self._bus.server_version):
            raise DeadreckonError(f"the NATS server is version {version}. Upgrade it to 2.14.4 or later.")
        try:
            info = await self._api("STREAM.INFO", expect=(_NO_STREAM, _NOT_IN_THIS_ACCOUNT))
            if info.get("error", {}).get("err_code") == _NOT_IN_THIS_ACCOUNT and not self._imported:
                self._imported = True
                info = await self._api("STREAM.INFO", expect=(_NO_STREAM,))
        except NoResponders:
            raise Unavailable("the NATS server has JetStream off. Turn it on, with sync_interval: always.") from None
        if "error" in info and self._imported:
            raise Unavailable(f"there is no stream {STREAM} yet. Start control, which makes it.")
        if "error" in info:
            info = await self._api("STREAM.CREATE", CONFIG | {"num_replicas": replicas})
        self._bus.feeds = info.get("feeds")
        wrong = _unsafe_settings(info["config"])
        if info["config"].get("num_replicas", 1) < replicas:
            wrong.append(f"num_replicas must be {replicas}")
        if wrong:
            raise DeadreckonError(f"the stream {STREAM} could lose events: {'; '.join(wrong)}. Change its settings.")
        if info["config"].get("allow_atomic") and info["config"].get("num_replicas", 1) == 1:  # Raft has its own
            self._store = GroupCommit(self._store_one, self._store_all).append

    async def append(self, task: str, data: bytes, event_type: str, expected: int) -> int:
        with fault_points.around(event_type, data):
            return await self._store(Append(task, data, event_type, expected))

    async def _acknowledged(self, append: Append, headers: dict[str, str]) -> dict[str, Any]:
        reply = await self._bus.request(subjects.events(append.task), append.data, _TIMEOUT_SECONDS, headers)
        ack: dict[str, Any] = msgspec.json.decode(reply)
        return ack

    async def _store_all(self, appends: Sequence[Append]) -> int | None:
        """An atomic batch. The server checks each guard, and answers after one fsync for all."""
        try:
            self._bus.check(max(len(append.data) for append in appends))
            batch = secrets.token_urlsafe(6)
            *leading, (last, headers) = [
                (append, _headers(append) | {"Nats-Batch-Id": batch, "Nats-Batch-Sequence": str(number)})
                for number, append in enumerate(appends, 1)
            ]
            for append, its_headers in leading:
                self._bus.send(subjects.events(append.task), append.data, its_headers)
            ack = await self._acknowledged(last, headers | {"Nats-Batch-Commit": "1"})
        except (UsageError, Forbidden):  # each finds that out for itself
            return None
        return int(ack["seq"]) - len(appends) + 1 if ack.get("count") == len(appends) else None

    async def _store_one(self, append: Append) -> int:
        ack = await self._acknowledged(append, _headers(append))
        if (error := ack.get("error")) is None:
            return int(ack["seq"])
        if error.get("err_code") in _CONFLICTS:
            raise Conflict
        if error.get("err_code") in _BETWEEN_LEADERS or error.get("code") == 429:
            raise Unavailable(f"the NATS server cannot store events just now: {error.get('description')}")
        raise LogRefused(f"the NATS server cannot store events: {error.get('description')}. Make room on its disk.")

    async def _get(self, request: dict[str, Any]) -> tuple[list[Stored], Mapping[str, str]]:
        """A page from any replica, and the headers that end it."""
        try:
            async with self._pages:
                *page, end = await self._bus.gather(
                    subjects.stream_api("DIRECT.GET", imported=self._imported),
                    msgspec.json.encode(request | {"max_bytes": _PAGE_BYTES}),
                    self._page_timeout.seconds,
                    is_last=lambda message: "Nats-Sequence" not in message.headers,
                )
        except NoAnswer:  # a replica hangs, or else the link is slow
            self._page_timeout.take()
            raise
        if end.headers.get("Status") not in ("204", "404"):
            raise Unavailable(f"the stream {STREAM} cannot be read just now: {dict(end.headers)}")
        return [_stored(message) for message in page], end.headers

    async def read(self, task: str | None, after: int, limit: int = 4096) -> list[Stored]:
        return (await self._get({"seq": after + 1, "next_by_subj": subjects.events(task or EVERY), "batch": limit}))[0]

    async def lasts(self, tasks: Sequence[str]) -> list[Stored]:
        found: dict[str, Stored] = {}
        newest = await self.last(None)
        while newest is not None and (missing := [task for task in tasks if task not in found]):
            page, end = await self._get({"multi_last": [*map(subjects.events, missing)]})
            if not page:  # only the leader can say that there is none
                found |= {task: last for task in missing if (last := await self.last(task))}
                break
            if int(end["Nats-UpTo-Sequence"]) < newest.seq:
                raise Unavailable(f"a replica of the stream {STREAM} lags")
            found |= {stored.task: stored for stored in page}
        return sorted(found.values(), key=lambda stored: stored.seq)

    async def last(self, task: str | None) -> Stored | None:
        request = {"last_by_subj": subjects.events(task or EVERY)}
        async with self._lasts:
            reply = await self._api("STREAM.MSG.GET", request, expect=(NO_MESSAGE,))
        if (message := reply.get("message")) is None:
            return None
        data = base64.b64decode(message.get("data", ""))
        return Stored(subjects.last_token(message["subject"]), message["seq"], data)

    async def tasks(self, only: str | None = None) -> dict[str, int]:
        found: dict[str, int] = {}
        offset, prefix = 0, len(subjects.events(""))
        while True:
            info = await self._api("STREAM.INFO", {"subjects_filter": subjects.events(only or EVERY), "offset": offset})
            page = info["state"].get("subjects") or {}
            counts = {subject[prefix:]: count for subject, count in page.items()}
            found |= {task: count for task, count in counts.items() if subjects.is_name(task) or task == only}
            offset += len(page)
            if not page or offset >= info.get("total", 0):
                return found

    async def gaps(self) -> int:
        state = (await self._api("STREAM.INFO"))["state"]
        return int(state["last_seq"] - state["messages"])

    async def remove(self, seq: int, *, overwrite: bool = True) -> None:
        request = {"seq": seq, "no_erase": not overwrite}
        reply = await self._api("STREAM.MSG.DELETE", request, expect=(NO_MESSAGE, _NO_SEQUENCE, _NOT_DELETED))
        if "not permitted" in reply.get("error", {}).get("description", ""):
            raise DeadreckonError(
                f"the stream {STREAM} has deny_delete on, which cannot be turned off. "
                "To erase, back it up and restore it to a new server."
            )

    async def replicas(self) -> tuple[int, int]:
        info = await self._api("STREAM.INFO")
        followers = (info.get("cluster") or {}).get("replicas") or ()
        current = sum(bool(each.get("current")) and not each.get("offline") for each in followers)
        return 1 + current, info["config"].get("num_replicas", 1)

    @asynccontextmanager
    async def deliveries(self, task: str | None) -> AsyncIterator[AsyncIterator[Stored]]:
        async def stored(messages: AsyncIterator[Message]) -> AsyncIterator[Stored]:
            async for message in messages:
                if message.headers.keys() >= {"Nats-Subject", "Nats-Sequence", "Nats-Last-Sequence"}:
                    yield _stored(message, int(message.headers["Nats-Last-Sequence"]))

        async with self._bus.subscribe(subjects.committed(task or EVERY)) as messages:
            yield stored(messages)
